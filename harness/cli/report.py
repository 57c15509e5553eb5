"""The `report` command."""

from __future__ import annotations

from datetime import UTC, datetime
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from harness.cli import options
from harness.cli.output import print_json, reporting_errors
from harness.errors import UsageError

if TYPE_CHECKING:
    from harness.reports.overview import RunSummary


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


_BY_SUFFIX = {".md": Format.markdown, ".xml": Format.junit, ".html": Format.html, ".htm": Format.html}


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
    from dataclasses import replace

    from harness.records.find import gather
    from harness.reports import formats, html_page
    from harness.reports.overview import overview_of
    from harness.system import files

    def is_wanted(run: RunSummary) -> bool:
        is_recent = since is None or run.started >= since.replace(tzinfo=UTC)
        is_of = fnmatchcase(run.backend, backend.lower()) and run.commit.startswith(commit.lower())
        return is_recent and is_of and verdict in (None, run.status)

    with reporting_errors(as_json):
        for folder in logs or ():
            if not folder.is_dir():
                raise UsageError(f"{folder} is not a folder", "Give --logs the folder that holds the runs.")
        overview = overview_of(gather(logs or Path().glob("logs")))
        overview = replace(overview, runs=list(filter(is_wanted, overview.runs)))
        render = {
            Format.terminal: formats.as_terminal,
            Format.markdown: formats.as_markdown,
            Format.junit: formats.as_junit,
            Format.html: html_page.as_html,
            Format.github: formats.as_annotations,
        }[format_ or _BY_SUFFIX.get(output.suffix.lower() if output else "", Format.terminal)]
        if output:
            output.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(output, render(overview))
        if as_json:
            print_json(formats.as_data(overview))
        elif not output:
            print(render(overview), end="")
