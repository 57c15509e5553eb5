"""Start the guardian, and tell it what to do if the harness is killed. `guardian.py` describes the protocol."""

import json
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

_LOCK = threading.Lock()


def start() -> None:
    """Start the guardian, unless it runs already. This does not wait for it."""
    _send("")


def add_task(key: str, task: Mapping[str, object]) -> None:
    _send(f"+{key} {json.dumps(task)}\n")


def remove_task(key: str) -> None:
    _send(f"-{key}\n")


def _send(line: str) -> None:
    data = line.encode()
    with _LOCK, suppress(BrokenPipeError):
        pipe = _pipe()
        while data:
            data = data[os.write(pipe, data) :]


@cache
def _pipe() -> int:
    open_standard_descriptors()
    reading, writing = os.pipe()
    script = Path(__file__).with_name("guardian.py")
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    argv = [sys.executable, "-I", "-S", str(script), str(script.parents[2])]
    os.posix_spawn(argv[0], argv, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, reading, 0), *quiet], setpgroup=0)
    os.close(reading)
    return writing


def open_standard_descriptors() -> None:
    """Open /dev/null on each that a parent closed. Otherwise a log or a pipe would take its number and its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
