"""Treat Ctrl-C, a cancelled CI job and a closed terminal alike: each must end our children and leave a record."""

import signal
import threading
from typing import NoReturn

_INTERRUPTED = threading.Event()


class _Interrupt(KeyboardInterrupt):
    """Python would exit by SIGINT if a plain `KeyboardInterrupt` passed through `exec`, even a handled one."""


def raise_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _raise)


def is_interrupt(error: BaseException) -> bool:
    """Some libraries, such as pydantic, turn a `KeyboardInterrupt` into an error of their own."""
    return isinstance(error, KeyboardInterrupt) or _INTERRUPTED.is_set()


def _raise(*_: object) -> NoReturn:
    _INTERRUPTED.set()
    raise _Interrupt
