"""End our children and leave a record, however the harness is stopped.

Ctrl-C, a cancelled CI job and a closed terminal are treated alike. After a kill the guardian cleans up: `guardian.py`
describes the protocol.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_INTERRUPTED = threading.Event()
_LOCK = threading.Lock()
_MAIN_THREAD_DEFERS = threading.Event()


class _Interrupt(KeyboardInterrupt):
    """Python would exit by SIGINT if a plain `KeyboardInterrupt` passed through `exec`, even a handled one."""


def raise_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _raise)


def is_interrupt(error: BaseException) -> bool:
    """Some libraries, such as pydantic, turn a `KeyboardInterrupt` into an error of their own."""
    return isinstance(error, KeyboardInterrupt) or _INTERRUPTED.is_set()


def _raise(*_: object) -> None:
    _INTERRUPTED.set()
    if not _MAIN_THREAD_DEFERS.is_set():
        raise _Interrupt


@contextmanager
def deferred() -> Iterator[None]:
    """Let a short block finish before an interrupt is raised. A signal mask would not do: any thread may take one."""
    if threading.current_thread() is not threading.main_thread() or _INTERRUPTED.is_set():
        yield
        return
    _MAIN_THREAD_DEFERS.set()
    try:
        yield
    finally:
        _MAIN_THREAD_DEFERS.clear()
    if _INTERRUPTED.is_set():
        raise _Interrupt


def start_guardian() -> None:
    """Start the guardian, unless it runs already. This does not wait for it."""
    _send("")


def add_cleanup(key: str, task: Mapping[str, object]) -> None:
    _send(f"+{key} {json.dumps(task)}\n")


def remove_cleanup(key: str) -> None:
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
