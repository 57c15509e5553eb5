"""How long steps report to whoever is watching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int, int], None]
"""Takes the amount done and the total."""


class Progress:
    """Reports nothing. The command line has subclasses that print."""

    @contextmanager
    def step(self, title: str) -> Iterator[Advance]:
        yield lambda done, total: None

    def notice(self, text: str) -> None:
        pass


SILENT = Progress()
