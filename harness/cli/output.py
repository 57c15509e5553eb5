"""Results go to stdout, all else to stderr. Neither stream raises, even if closed, full or without a reader."""

import errno
import io
import json
import os
import select
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import typer

from harness.cli import progress
from harness.errors import Exit, HarnessError
from harness.reports.screens import Screen
from harness.reports.text import aligned, inert
from harness.system.interrupts import open_standard_descriptors
from harness.system.progress import Progress

if TYPE_CHECKING:
    from harness.schema.record import Record

_COLOURS = dict.fromkeys(("PASS", "BUILT", "READY", "FOUND", "SOUND"), "green") | {"ALTERED": "red", "FAIL": "red"}
_FORCE_COLOUR = {"FORCE_COLOR", "TTY_COMPATIBLE"}
# Nobody reads the stream: the reader has left, or the descriptor is not open for writing.
_UNREAD = (errno.EPIPE, errno.ECONNRESET, errno.EBADF)


class Output(io.FileIO):
    """A descriptor that drops its output after the first error."""

    error: OSError | None = None
    """Why output that someone wanted was lost."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._is_terminal = self.isatty()

    def write(self, data: Any) -> int:
        try:
            while not self.error:
                if (written := super().write(data)) is not None:
                    return written
                select.select([], [self], [])  # the parent made the descriptor non-blocking
        except OSError as error:
            if error.errno not in _UNREAD and not self._is_terminal:
                self.error = error
        return len(data)


def guard_streams() -> Output:
    """Replace the standard streams by ones that never raise. Return the output behind stdout."""
    open_standard_descriptors()
    stdout = Output(1)
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    sys.stdout, sys.stderr = _as_text(stdout, sys.stdout), _as_text(Output(2), sys.stderr)
    return stdout


def _as_text(output: Output, old: TextIO | None) -> TextIO:
    encoding = old.encoding if old else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(output), encoding, "backslashreplace", line_buffering=True)


def print_json(data: object) -> None:
    text = json.dumps(data, indent=2, default=lambda model: model.model_dump(mode="json"))
    # Escaping the second # keeps a CI runner from reading `##[...]` in a string as a command.
    print(text.replace("##", "#\\u0023"), flush=True)


def print_screen(screen: Screen, to_stderr: bool) -> None:
    stream, pieces = sys.stderr if to_stderr else sys.stdout, list(_styled(screen))
    if not (stream.isatty() or os.environ.keys() & _FORCE_COLOUR):  # rich is slow to import
        print("".join(text for text, _ in pieces).expandtabs(), end="", file=stream, flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=to_stderr, soft_wrap=True, highlight=False)
    console.begin_capture()
    console.print(Text.assemble(*pieces), end="")
    print(console.end_capture(), end="", file=stream, flush=True)


def _styled(screen: Screen) -> Iterator[tuple[str, str]]:
    """Yield the pieces of a screen's text, each with its style."""
    yield f"{screen.word}  " if screen.word else "", f"bold {_COLOURS.get(screen.word, 'yellow')}"
    yield f"{inert(screen.headline)}\n", "bold"
    width = max((len(label) for label, _ in screen.rows), default=0)
    for label, value in screen.rows:
        yield f"  {label:{width}}  ", "dim"
        yield f"{inert(value)}\n", ""
    if screen.table:
        head, *lines = aligned(screen.table)
        yield f"\n  {head}\n", "dim"
        yield from ((f"  {line}\n", "") for line in lines)


def print_error(error: HarnessError) -> None:
    for line in error.summary.split("\n"):
        print(f"error: {inert(line)}", file=sys.stderr)
    print(f"try: {inert(error.hint)}", file=sys.stderr)


def print_result(data: object, screens: Iterable[Screen], as_json: bool) -> None:
    """Print either the data or the screens."""
    if as_json:
        print_json(data)
    else:
        for screen in screens:
            print_screen(screen, to_stderr=False)


def finish(data: object, screens: Iterable[Screen], as_json: bool, code: int) -> NoReturn:
    """Print a verdict and exit. With --json its screens are still shown, on stderr."""
    for screen in screens:
        print_screen(screen, as_json)
    if as_json:
        print_json(data)
    raise typer.Exit(code)


def conclude(
    command: Callable[[Path, Progress], "Record"], logs: Path, as_json: bool, copies: Mapping[str, Path | None] = {}
) -> None:
    """Run a command, print its record and exit. `copies` says where files of the run's folder are wanted too."""
    from harness.records.store import RECORD
    from harness.reports.screens import run
    from harness.system import files
    from harness.verdicts.recorder import Interrupted

    try:
        record = command(logs, progress.for_stderr())
    except Interrupted as interrupted:
        record = interrupted.record
    # Under `watch`, stdout is the program's.
    print_screen(run.of_record(record, logs / record.id / RECORD), as_json or record.kind == "watch")
    if as_json:
        print_json(record)
    for name, target in copies.items():
        if target and name in record.files:
            target.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(target) as scratch:
                scratch.write_bytes((logs / record.id / name).read_bytes())
    raise typer.Exit(Exit.INCONCLUSIVE if record.exit_code is None else record.exit_code)
