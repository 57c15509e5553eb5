"""Ask the host for a fact that a run can do without."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
Default = TypeVar("Default")


def ask(probe: Callable[[], T], otherwise: Default) -> T | Default:
    """Return the probe's answer. Drivers and emulated kernels fail in ways that their libraries do not declare."""
    try:
        return probe()
    except Exception:
        return otherwise
