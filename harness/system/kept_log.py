"""The log of a server that may outlive the harness. A process of its own hides the secrets and rotates the file.

That process reads the server's output from stdin, so it ends with the server. Its stdout is a socket to the harness,
which sends the secrets there. While that socket is open the harness reads the log, so the log is not rotated.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from harness.errors import PrerequisiteError
from harness.parsers import own_words  # noqa: F401  # imported early, as the server may outlive this installation
from harness.redaction import Secrets
from harness.system import hidden_files, process

_NEEDED_BY_PYTHON = ("HOME", "PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


@contextmanager
def writing(log: Path, secrets: Secrets) -> Iterator[subprocess.Popen[bytes]]:
    """Start the process that writes its stdin to `log`. It rotates the file once this block has ended."""
    env = {name: os.environ[name] for name in _NEEDED_BY_PYTHON if name in os.environ}
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            writer = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, log, str(process.MAX_OUTPUT_BYTES // 2)],
                env=env | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        assert writer.stdin
        with writer.stdin:
            if not ours.recv(1):
                raise PrerequisiteError(f"could not start to write {log}", "Check TMPDIR, or leave out --keep-serving.")
            ours.sendall(f"{json.dumps(secrets.values)}\n".encode())
            yield writer


def _write(log: Path, most_bytes: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # only the server's end may close its pipe
        signal.signal(number, signal.SIG_IGN)
    os.umask(0o077)
    file: BinaryIO = log.open("ab", buffering=0)
    harness = socket.socket(fileno=1)
    harness.sendall(b"\n")
    secrets = Secrets(tuple(json.loads(harness.makefile().readline())))
    for block in hidden_files.hide_in_live_log(iter(partial(os.read, 0, 1 << 16), b""), secrets):
        with suppress(OSError):  # a full disk loses output, and must not stop the server
            if file.tell() + len(block) > most_bytes and select.select([harness], [], [], 0)[0]:
                file = _rotate(file, log, most_bytes)
            file.write(block)


def _rotate(file: BinaryIO, log: Path, most_bytes: int) -> BinaryIO:
    # Only a file that the harness was reading is larger, and the run's folder has a copy of that.
    file.truncate(min(file.tell(), most_bytes))
    with suppress(FileNotFoundError):
        log.replace(f"{log}.1")
    following = log.open("xb", buffering=0)
    file.close()
    return following


if __name__ == "__main__":
    _write(Path(sys.argv[1]), int(sys.argv[2]))
