"""Progress on stderr: a bar on a terminal, plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from harness.reports.text import duration, inert
from harness.system.progress import Advance, Progress

_LINE_SECONDS = 30


def for_stderr() -> Progress:
    on_terminal = sys.stderr.isatty() and not os.environ.get("CI") and os.environ.get("TERM") != "dumb"
    return _Bars() if on_terminal else _Lines()


class _Lines(Progress):
    """Prints a line for each step, and the share done every 30 seconds."""

    @contextmanager
    def step(self, title: str) -> Iterator[Advance]:
        started = last = time.monotonic()

        def advance(done: int, total: int) -> None:
            nonlocal last
            if total and time.monotonic() - last >= _LINE_SECONDS:
                last = time.monotonic()
                left = f", about {duration((last - started) * (total - done) / done)} left" if done else ""
                _say(f"{title}: {100 * done // total}%{left}")

        _say(title)
        yield advance

    @contextmanager
    def lines(self, names: Sequence[str]) -> Iterator[dict[str, Callable[[str], None]]]:
        last: dict[str, str] = {}

        def show(name: str, text: str) -> None:
            if text and last.get(name) != text:
                last[name] = text
                _say(f"{name}: {text}")

        yield {name: partial(show, name) for name in names}

    def notice(self, text: str) -> None:
        _say(f"note: {text}")


class _Bars(_Lines):
    """Shows a bar for each step. A nested step gets a bar below the first."""

    def __init__(self) -> None:
        from rich import progress as rich
        from rich.console import Console

        self._bars = rich.Progress(
            rich.TextColumn("{task.description}", markup=False),
            *(rich.BarColumn(), rich.TaskProgressColumn(), rich.TimeElapsedColumn(), rich.TimeRemainingColumn()),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
        )

    @contextmanager
    def step(self, title: str) -> Iterator[Advance]:
        bars, started = self._bars, time.monotonic()
        task = bars.add_task(inert(title), total=None)
        bars.start()
        try:
            yield lambda done, total: bars.update(task, completed=done, total=total)
        finally:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()
        if (seconds := time.monotonic() - started) >= 1:
            _say(f"{title}: {seconds:.0f} s")

    @contextmanager
    def lines(self, names: Sequence[str]) -> Iterator[dict[str, Callable[[str], None]]]:
        bars = self._bars
        tasks = {name: bars.add_task(name, total=None) for name in names}
        with bars:
            yield {
                name: partial(lambda own, text: bars.update(tasks[own], description=inert(f"{own}: {text:.70}")), name)
                for name in names
            }
        for task in tasks.values():
            bars.remove_task(task)


def _say(text: str) -> None:
    print(f"{inert(text)}\n", end="", file=sys.stderr, flush=True)  # in one piece, since threads share the stream
