"""The `gate` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from harness.cli import options, progress
from harness.cli.options import At, MatrixName, MatrixPin
from harness.cli.output import print_json, print_screen, reporting_errors
from harness.errors import VERDICT_EXITS


def gate(
    file: MatrixName = None,
    pin: MatrixPin = None,
    at: At = "",
    source: options.Source = None,
    max_age: options.MaxAge = None,
    trust: options.Trust = None,
    summary: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Append the grid here, as Markdown.")
    ] = None,
    logs: options.RecordFolders = None,
    as_json: options.Json = False,
) -> None:
    """Exit 0 only if every required cell has a passing record for its commit, recipe and model.

    Example: llama-harness gate release.yaml --pin v0.7.0 --logs gathered --trust release.pub
    """
    from harness.release import gate as command
    from harness.release import screens as release
    from harness.release.gate import MatrixChoice

    asked = command.GateOptions(logs or [Path("logs")], max_age, trust or (), summary)
    with reporting_errors(as_json):
        found = command.gate(MatrixChoice(file, pin, source, at), asked, progress.for_stderr())
    print_screen(release.of_gate(found), as_json)
    if as_json:
        print_json(found.model_dump(mode="json"))
    raise typer.Exit(VERDICT_EXITS[found.verdict])
