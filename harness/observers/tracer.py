"""Preload the tracer into a program, and collect what it writes. native/trace_output.c describes the folder."""

import codecs
import fcntl
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.observers.live_process import mapped_names
from harness.parsers.trace import SUFFIX, Trace
from harness.system import files, native

LIBRARY = "trace"
_FOLDER_VARIABLE = "HARNESS_TRACE_FOLDER"
_LONGEST_PARENT = 60  # a socket's whole path has about 100 bytes
# The option that gives the peer's pid, as this process sees it: LOCAL_PEERPID, or the start of `struct ucred`.
_PEER = (0, 2) if sys.platform == "darwin" else (socket.SOL_SOCKET, socket.SO_PEERCRED)
_LONGEST_ID = 64


class Tracer:
    def __init__(self, folder: Path, name: str, why_off: str | None, held: ExitStack) -> None:
        self.folder = folder
        self.library = None if why_off else native.library(LIBRARY)
        self.why_off = None if self.library else why_off or native.why_missing(LIBRARY)
        self._trace = Trace(f"{name}{SUFFIX}")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for filename in ("trace", "not-loaded", "complete", "crashed"):
            (folder / filename).touch()
        self._file = held.enter_context((folder / "trace").open("rb"))

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        if not self.library:
            return dict(env)
        return {**native.preloading(self.library, env), _FOLDER_VARIABLE: str(self.folder)}

    @property
    def was_loaded(self) -> bool:
        return not (self.folder / "not-loaded").exists()

    @property
    def first_crash(self) -> int | None:
        """The signal with which a process crashed after `watch` had examined it."""
        return next(iter((self.folder / "crashed").read_bytes()), None)

    def why_unreachable(self, process: psutil.Process) -> str | None:
        """Return why a process that uses llama.cpp cannot report. Only /proc tells this cheaply."""
        names = mapped_names(process.pid)
        if not (self.library and any(each.startswith(("libllama.", "libllama-", "libggml")) for each in names)):
            return None
        if self.library.name not in names:
            return "LD_PRELOAD was not passed on to it"
        if process.uids().effective not in (0, os.geteuid()):
            return "it runs as another user"
        # A process that sets its title overwrites its environment, which then reads as empty.
        if (env := process.environ()) and env.get(_FOLDER_VARIABLE) != str(self.folder):
            return f"{_FOLDER_VARIABLE} was not passed on to it"
        is_hidden = not os.access(f"/proc/{process.pid}/root{self.folder}", os.F_OK) and mapped_names(process.pid)
        return "it has a temporary folder of its own" if is_hidden else None

    def read(self) -> Trace:
        """Return the trace so far."""
        self._trace.add(self._decoder.decode(self._file.read()))
        return self._trace

    def why_incomplete(self) -> str | None:
        """Return why the trace that was last read may lack something that happened."""
        if self.why_off:
            return self.why_off
        if not self.was_loaded:
            return "the tracer was not loaded: the program is static, or the system refuses to preload into it"
        if not (self.folder / "complete").exists():
            with suppress(OSError):
                return str((self.folder / "why").readlink())
            return "the tracer could not write all of the trace: the disk is full, or the trace has reached 64 MiB"
        return self._trace.unusable or self._trace.damage

    def store(self, folder: Path) -> None:
        """Copy the trace that was last read into a run's folder."""
        with files.replacing(folder / self._trace.filename) as scratch:
            scratch.write_bytes(os.pread(self._file.fileno(), self._file.tell(), 0))


@contextmanager
def tracing(name: str, why_off: str | None = None) -> Iterator[Tracer]:
    """Yield the tracer for the process NAME. A program that outlives the block finds the folder gone, and goes on."""
    parent = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_PARENT else None
    folder = Path(tempfile.mkdtemp(prefix="llama-harness-", dir=parent)).absolute()
    with ExitStack() as held:
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        with suppress(OSError):  # systemd-tmpfiles spares a locked folder, however long a server runs
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield Tracer(folder, name, why_off, held)


class Call(NamedTuple):
    pid: int
    load: str
    """The id of the model's load in the trace. Empty for a graph of no known model."""


@contextmanager
def listening(folder: Path, patience: float) -> Iterator[socket.socket]:
    """Yield the socket on which a traced process says that it has reported something, and then waits to be examined.

    `patience` is how long `next_call` waits.
    """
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
