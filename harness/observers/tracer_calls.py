"""The socket on which a traced process says that it has reported something, and then waits to be examined."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

# The option that gives the peer's pid, as this process sees it: LOCAL_PEERPID, or the start of `struct ucred`.
_PEER = (0, 2) if sys.platform == "darwin" else (socket.SOL_SOCKET, socket.SO_PEERCRED)
_LONGEST_ID = 64


class Call(NamedTuple):
    pid: int
    load: str
    """The id of the model's load in the trace. Empty for a graph of no known model."""


@contextmanager
def listening(folder: Path, patience: float) -> Iterator[socket.socket]:
    """`patience` is how long `next_call` waits."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen(socket.SOMAXCONN)
        listener.settimeout(patience)
        yield listener


@contextmanager
def next_call(listener: socket.socket) -> Iterator[Call | None]:
    """Yield the next call, or None if none comes. The caller waits until the block ends."""
    try:
        connection, _ = listener.accept()
    except TimeoutError:
        yield None
        return
    with connection:
        call = None
        with suppress(OSError):  # the caller was killed or stopped
            connection.settimeout(5)
            load = connection.recv(_LONGEST_ID).rstrip(b"\0").decode(errors="replace")
            call = Call(int.from_bytes(connection.getsockopt(*_PEER, 12)[:4], sys.byteorder), load)
        yield call
