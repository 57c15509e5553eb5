"""The `report` command."""

from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from harness.cli import options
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
    format_: Annotated[
        Format | None, Option("--format", case_sensitive=False, help="By default, what --output's name suggests.")
    ] = None,
    output: Annotated[Path | None, Option("--output", metavar="FILE", help="Write here, not to stdout.")] = None,
    backend: Annotated[str, Option(metavar="NAME", help="Only this backend.", show_default=False)] = "*",
    commit: Annotated[str, Option(metavar="HASH", help="Only commits that start so.", show_default=False)] = "",
    verdict: Annotated[Status | None, Option(case_sensitive=False, help="Only runs that ended so.")] = None,
    since: Annotated[datetime | None, Option(metavar="DATE", formats=["%Y-%m-%d"], help="Only from this day.")] = None,
    logs: options.RecordFolders = None,
    as_json: options.Json = False,
) -> None:
    """Show records: backends by commit, each cell's history, speed over time, and the evidence.

    Example: llama-harness report --output report.html --since 2026-12-01
    """
    from harness.commands import report as command
    from harness.reports import formats

    with reporting_errors(as_json):
        overview = command.read_overview(logs, command.RunFilter(backend, commit, verdict, since))
        if output:
            command.write_report(overview, format_, output)
        if as_json:
            print_json(formats.as_data(overview))
        elif not output:
            print(command.render(overview, format_ or Format.terminal), end="")
