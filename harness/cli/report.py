"""The `report` command."""

from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options, progress
from harness.cli.output import print_json, reporting_errors


class Format(StrEnum):
    terminal = "terminal"
    markdown = "markdown"
    junit = "junit"
    html = "html"
    github = "github"


class Status(StrEnum):
    passed = "pass"
    fail = "fail"
    inconclusive = "inconclusive"
    built = "built"


def report(
    file: Annotated[
        str | None, Argument(metavar="[MATRIX]", help="Lead with the gate's result for this matrix.")
    ] = None,
    format_: Annotated[
        Format | None, Option("--format", case_sensitive=False, help="By default, what --output's name suggests.")
    ] = None,
    output: Annotated[Path | None, options.output("--output", "Write here, not to stdout.")] = None,
    backend: Annotated[str, Option(metavar="NAME", help="Only this backend.", show_default=False)] = "*",
    commit: Annotated[str, Option(metavar="HASH", help="Only commits that start so.", show_default=False)] = "",
    verdict: Annotated[Status | None, Option(case_sensitive=False, help="Only runs that ended so.")] = None,
    since: Annotated[datetime | None, Option(metavar="DATE", formats=["%Y-%m-%d"], help="Only from this day.")] = None,
    pin: options.MatrixPin = None,
    at: options.At = "",
    source: options.Source = None,
    max_age: options.MaxAge = None,
    trust: options.Trust = None,
    logs: options.RecordFolders = None,
    as_json: options.Json = False,
) -> None:
    """Say whether a release can ship, why each failure failed, and when a cell or its speed changed.

    With a matrix, or with one of the gate's flags, the report starts with the gate's result.

    Example: llama-harness report release.yaml --pin v0.7.0 --output report.html
    """
    from harness.release import report as command
    from harness.release.gate import GateOptions, MatrixChoice, decider_for
    from harness.release.pages import formats

    with reporting_errors(as_json):
        choice, asked = MatrixChoice(file, pin, source, at), GateOptions((), max_age, trust or ())
        has_gate = choice != MatrixChoice() or asked != GateOptions(())
        decide = decider_for(choice, asked, progress.for_stderr()) if has_gate else None
        overview = command.read_overview(logs, command.RunFilter(backend, commit, verdict, since), decide)
        if output:
            command.write_report(overview, format_, output)
        if as_json:
            print_json(formats.as_data(overview))
        elif not output:
            print(command.render(overview, format_ or Format.terminal), end="")
