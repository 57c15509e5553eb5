"""Results go to stdout, everything else to stderr."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from harness.errors import HarnessError, StageError, as_harness_error
from harness.redaction import hide_logins
from harness.reports.text import aligned, inert

if TYPE_CHECKING:
    from harness.reports.screens.base import Screen

_COLOURS = {
    "PASS": "green",
    "BUILT": "green",
    "READY": "green",
    "FOUND": "green",
    "SOUND": "green",
    "ALTERED": "red",
    "FAIL": "red",
}


def print_json(data: object) -> None:
    # Escaping the second # keeps a CI runner from reading `##[...]` in a string as a command.
    print(json.dumps(data, indent=2).replace("##", "#\\u0023"), flush=True)


def print_screen(screen: Screen, as_json: bool) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=as_json, soft_wrap=True, highlight=False)
    console.begin_capture()
    word = f"{screen.word}  " if screen.word else ""
    console.print(
        Text.assemble((word, f"bold {_COLOURS.get(screen.word, 'yellow')}"), (inert(screen.headline), "bold"))
    )
    width = max((len(label) for label, _ in screen.rows), default=0)
    for label, value in screen.rows:
        console.print(Text.assemble((f"  {label:{width}}  ", "dim"), inert(value)))
    if screen.table:
        head, *lines = aligned(screen.table)
        console.print(Text(f"\n  {head}", "dim"))
        for line in lines:
            console.print(Text(f"  {line}"))
    print(console.end_capture(), end="", file=console.file, flush=True)


def print_error(error: HarnessError) -> None:
    for line in error.summary.split("\n"):
        print(f"error: {inert(line)}", file=sys.stderr)
    print(f"try: {inert(error.hint)}", file=sys.stderr)


@contextmanager
def reporting_errors(as_json: bool) -> Iterator[None]:
    """Turn an error into its message and its exit code."""
    try:
        yield
    except (HarnessError, OSError) as caught:
        error = as_harness_error(caught)
        print_error(error)
        if as_json:
            class_ = error.class_ if isinstance(error, StageError) else None
            print_json({"error": {"class": class_, "summary": hide_logins(error.summary), "hint": error.hint}})
        raise typer.Exit(error.exit_code) from None
