"""The `matrix` command."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from harness.cli import options, progress
from harness.cli.options import At, MatrixName, MatrixPin
from harness.cli.output import print_json, print_screen, reporting_errors
from harness.errors import UsageError


class Emit(StrEnum):
    github = "github"
    gitlab = "gitlab"


def matrix(
    file: MatrixName = None,
    listing: Annotated[bool, Option("--list", help="Print the cells, and run none.")] = False,
    only: Annotated[
        list[str] | None, Option(metavar="CELL", help="An id, pattern, recipe or name. Repeatable.")
    ] = None,
    failed: Annotated[bool, Option("--failed", help="Only cells that were tried and have not passed.")] = False,
    build_only: Annotated[bool, Option("--build-only", help="Build, and run nothing.")] = False,
    slurm: Annotated[bool, Option("--slurm", help="Run each cell as a Slurm job, and wait.")] = False,
    emit: Annotated[Emit | None, Option(case_sensitive=False, help="Print the jobs for this CI.")] = None,
    pin: MatrixPin = None,
    at: At = "",
    source: options.Source = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Run the cells of a matrix here or on Slurm, or emit them for CI. If interrupted, the same command resumes.

    Example: llama-harness matrix nightly.yaml --only 'cuda@*'
    """
    from harness.release import matrix as command
    from harness.release import screens as release
    from harness.release.gate import MatrixChoice

    choice, shown = MatrixChoice(file, pin, source, at), progress.for_stderr()
    asked = command.MatrixOptions(logs, only or (), failed, build_only, slurm)
    with reporting_errors(as_json):
        if listing + slurm + bool(emit) > 1:
            raise UsageError("--list, --slurm and --emit exclude one another", "Give one of them.")
        if emit:
            _print_jobs(command.emit_jobs(choice, asked, emit, shown), as_json or emit == Emit.github)
            return
        if listing:
            cells, _ = command.list_cells(choice, asked, shown)
            if as_json:
                print_json({"cells": [release.cell_as_data(cell) for cell in cells]})
            else:
                print_screen(release.of_cells(cells), as_json)
            return
        results = command.run_matrix(choice, asked, shown)
    print_screen(release.of_results(results, code := command.exit_code(results)), as_json)
    if as_json:
        print_json({"cells": [each.model_dump(mode="json") for each in results]})
    raise typer.Exit(code)


def _print_jobs(jobs: dict[str, object], as_json: bool) -> None:
    import yaml

    class Dumper(yaml.SafeDumper):
        def represent_text(self, text: str) -> yaml.ScalarNode:
            return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)

    Dumper.add_representer(str, Dumper.represent_text)
    print(json.dumps(jobs) if as_json else yaml.dump(jobs, Dumper=Dumper, sort_keys=False, width=1000))
