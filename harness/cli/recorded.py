"""The end of a command that writes a record."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from harness.cli.output import print_json, print_screen
from harness.errors import Exit

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from harness.schema.record import Record


def conclude(command: Callable[[], Record], logs: Path, as_json: bool, copies: Mapping[str, Path | None] = {}) -> None:
    """Run a command, print its record and exit. `copies` says where files of the run's folder are wanted too."""
    from harness.records.store import RECORD
    from harness.reports.screens import run
    from harness.system import files
    from harness.verdicts.recorder import Interrupted

    try:
        record = command()
    except Interrupted as interrupted:
        record = interrupted.record
    except KeyboardInterrupt:  # before the run had a record, or while that was written
        raise typer.Exit(Exit.INTERRUPTED) from None
    # Under `watch`, stdout is the program's.
    print_screen(run.of_record(record, logs / record.id / RECORD), as_json or record.kind == "watch")
    if as_json:
        print_json(record.model_dump(mode="json"))
    for name, target in copies.items():
        if target and name in record.files:
            target.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(target) as scratch:
                scratch.write_bytes((logs / record.id / name).read_bytes())
    raise typer.Exit(Exit.INCONCLUSIVE if record.exit_code is None else record.exit_code)
