"""The `gate` command."""

from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from harness.cli import options, progress
from harness.cli.matrix import parse_commits, read_matrix_file
from harness.cli.options import At, MatrixName, MatrixPin
from harness.cli.output import print_json, print_screen, reporting_errors
from harness.errors import VERDICT_EXITS


def gate(
    file: MatrixName = None,
    pin: MatrixPin = None,
    at: At = "",
    source: options.Source = None,
    max_age: Annotated[float | None, Option(metavar="DAYS", min=0, max=36500, help="In place of max_age_days.")] = None,
    trust: options.Trust = None,
    summary: Annotated[Path | None, Option(metavar="FILE", help="Append the grid here, as Markdown.")] = None,
    logs: options.RecordFolders = None,
    as_json: options.Json = False,
) -> None:
    """Exit 0 only if every required cell has a passing record for its commit, recipe and model.

    Example: llama-harness gate release.yaml --pin v0.7.0 --logs gathered --trust release.pub
    """
    from datetime import UTC, datetime, timedelta

    from harness.cli.audit import trusted_keys
    from harness.commands.matrix import commits_of
    from harness.recipe.cells import cells_of
    from harness.records import gate as rules
    from harness.records.audit import audit
    from harness.records.find import gather
    from harness.reports import formats
    from harness.reports.screens import release
    from harness.system import files

    with reporting_errors(as_json):
        read = read_matrix_file(file, pin, source)
        policy = rules.Policy(
            now=datetime.now(UTC),
            max_age=timedelta(days=read.matrix.max_age_days if max_age is None else max_age),
            waivers=read.matrix.waivers,
            audit=partial(audit, trusted=trusted_keys(trust)),
            hash_of=cache(lambda path: files.sha256(path) if path.is_file() else None),
        )
        cells = cells_of(read, commits_of(read, parse_commits(at), progress.for_stderr()))
        found = rules.gate(cells, gather(logs or [Path("logs")]), policy)
        screen = release.of_gate(found)
        if summary:
            with summary.open("a", encoding="utf-8") as stream:
                stream.write(formats.markdown_section(f"Gate: {screen.word}, {screen.headline}", screen.table) + "\n")
    print_screen(screen, as_json)
    if as_json:
        print_json(found.model_dump(mode="json"))
    raise typer.Exit(VERDICT_EXITS[found.verdict])
