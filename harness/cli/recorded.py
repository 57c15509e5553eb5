"""The end of a command that writes a record."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from harness.cli.output import print_json, print_screen
from harness.errors import Exit

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from harness.records.recorder import Attempt


def conclude(
    attempt: Attempt, work: Callable[[Attempt], None], logs: Path, as_json: bool, copies: Mapping[str, Path | None] = {}
) -> None:
    """`copies` says where files of the run's folder are wanted too."""
    from harness.records.store import RECORD
    from harness.reports.screens import run
    from harness.system import files

    with suppress(KeyboardInterrupt):  # the record says so
        attempt.run(work)
    record = attempt.record
    if record.exit_code is None:  # interrupted while the record was written
        raise typer.Exit(Exit.INTERRUPTED)
    print_screen(run.of_record(record, logs / record.id / RECORD), as_json)
    if as_json:
        print_json(record.model_dump(mode="json"))
    for name, target in copies.items():
        if target and name in record.files:
            target.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(target) as scratch:
                scratch.write_bytes((attempt.folder / name).read_bytes())
    raise typer.Exit(record.exit_code)
