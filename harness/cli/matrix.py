"""The `matrix` command."""

from __future__ import annotations

import json
import re
import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from harness.cli import options, progress
from harness.cli.options import At, MatrixName, MatrixPin
from harness.cli.output import print_json, print_screen, reporting_errors
from harness.errors import UsageError

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from harness.recipe.cells import Cell, MatrixFile


class Emit(StrEnum):
    github = "github"
    gitlab = "gitlab"


def matrix(
    file: MatrixName = None,
    listing: Annotated[bool, Option("--list", help="Print the cells, and run none.")] = False,
    only: Annotated[
        list[str] | None, Option(metavar="CELL", help="An id, pattern, recipe or name. Repeatable.")
    ] = None,
    failed: Annotated[bool, Option("--failed", help="Only cells whose newest record is no pass.")] = False,
    build_only: Annotated[bool, Option("--build-only", help="Build, and run nothing.")] = False,
    slurm: Annotated[bool, Option("--slurm", help="Run each cell as a Slurm job, and wait.")] = False,
    emit: Annotated[Emit | None, Option(case_sensitive=False, help="Print the jobs for this CI.")] = None,
    pin: MatrixPin = None,
    at: At = "",
    source: options.Source = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Run the cells of a matrix here or on Slurm, or emit them for CI. After a stop, the same command goes on.

    Example: llama-harness matrix nightly.yaml --only 'cuda@*'
    """
    from harness.commands import matrix as flow
    from harness.reports.screens import release
    from harness.schedulers.slurm import run_on_slurm

    with reporting_errors(as_json):
        if listing + slurm + bool(emit) > 1:
            raise UsageError("--list, --slurm and --emit exclude one another", "Give one of them.")
        read, shown = read_matrix_file(file, pin, source), progress.for_stderr()
        if listing or emit:
            commits = flow.commits_of(read, parse_commits(at), shown)
            cells = _chosen(read, commits, only or [], logs if failed else None)
            _describe(cells, emit, _arguments(file, pin, source, commits), _as_flag(commits), as_json)
            return
        night = flow.MatrixProgress.begin(read, [only, failed, build_only, slurm], parse_commits(at), logs, shown)
        cells = _chosen(read, night.state.commits, only or [], logs if failed else None)
        runner: flow.Runner = partial(flow.run_here, only=only or [], logs=logs, building=build_only, progress=shown)
        if slurm:
            arguments = [*_arguments(file, pin, source, night.state.commits), *["--build-only"] * build_only]
            command = [sys.executable, "-m", "harness", "matrix", *arguments, f"--logs={logs.absolute()}"]
            runner = partial(run_on_slurm, command=command, logs=logs, progress=shown)
        results = night.run(cells, runner, shown)
    print_screen(release.of_results(results, code := flow.exit_code(results)), as_json)
    if as_json:
        print_json({"cells": [each.model_dump(mode="json") for each in results]})
    raise typer.Exit(code)


def read_matrix_file(file: str | None, pin: str | None, source: str | None) -> MatrixFile:
    from harness.recipe.cells import read_matrix, rules_for_other_pins

    read = read_matrix(file, pin or None, source)
    for index in rules_for_other_pins(read):
        progress.for_stderr().notice(f"rules.{index} does not apply to {pin}.")
    return read


def parse_commits(at: str) -> dict[str, str]:
    if not re.fullmatch(r"([^=,]+=[0-9a-f]{40}(,|$))*", at):
        raise UsageError(f"--at {at}: not BRANCH=COMMIT", "Give the commit's full hash.")
    return dict(re.findall(r"([^=,]+)=(\w+)", at))


def _as_flag(commits: Mapping[str, str]) -> str:
    return ",".join(f"{name}={commit}" for name, commit in commits.items())


def _arguments(file: str | None, pin: str | None, source: str | None, commits: Mapping[str, str]) -> list[str]:
    """What another process needs to arrive at the same cells."""
    flags = {"pin": pin, "source": source, "at": _as_flag(commits)}
    return [*([file] if file else ()), *(f"--{name}={value}" for name, value in flags.items() if value)]


def _chosen(read: MatrixFile, commits: Mapping[str, str], only: Sequence[str], failed_in: Path | None) -> list[Cell]:
    from harness.recipe.cells import cells_of, select
    from harness.records.find import gather, latest_by

    records = [each.record for each in gather([failed_in]).records if each.record.cell] if failed_in else []
    newest = latest_by(records, lambda record: record.cell and record.cell.id)
    failed = {name for name, record in newest.items() if record.verdict != "pass"}
    return select(cells_of(read, commits), only, lambda cell: not failed_in or cell.id in failed)


def _describe(cells: Sequence[Cell], emit: Emit | None, arguments: list[str], at: str, as_json: bool) -> None:
    import yaml

    from harness.redaction import hide_logins
    from harness.reports import ci_jobs
    from harness.reports.screens import release

    if emit and any(hide_logins(word) != word for word in arguments):
        raise UsageError("--source holds a login, which would be written into the pipeline", "Use a credential helper.")
    if emit == Emit.github:
        print(json.dumps(ci_jobs.for_github(cells, at)))
    elif emit:
        # Only a release names its pin.
        pipeline = ci_jobs.for_gitlab(cells, arguments, gating=any(word.startswith("--pin=") for word in arguments))
        print(json.dumps(pipeline) if as_json else yaml.safe_dump(pipeline, sort_keys=False, width=1000))
    elif as_json:
        print_json({"cells": [release.cell_as_data(cell) for cell in cells]})
    else:
        print_screen(release.of_cells(cells), as_json)
