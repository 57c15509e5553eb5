"""How long steps report to whoever is watching."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

Advance = Callable[[int, int], None]
"""Takes the amount done and the total."""


class Progress:
    """Reports nothing. The command line has subclasses that print."""

    @contextmanager
    def step(self, title: str) -> Iterator[Advance]:
        yield lambda done, total: None

    @contextmanager
    def lines(self, names: Sequence[str]) -> Iterator[dict[str, Callable[[str], None]]]:
        """Yield, for each of several things that go on at once, a function that says what it is doing."""
        yield dict.fromkeys(names, lambda text: None)

    def notice(self, text: str) -> None:
        pass


SILENT = Progress()
