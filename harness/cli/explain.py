"""The `explain` command."""

from typing import Annotated

import typer
from typer import Argument, Option

from harness.cli import options
from harness.cli.options import Placement
from harness.cli.output import print_json, print_screen, reporting_errors
from harness.errors import VERDICT_EXITS


def explain(
    log: Annotated[str, Argument(metavar="LOG", help="A log of a run or a build, or - for standard input.")],
    expect: Annotated[Placement | None, Option(case_sensitive=False, help="Fail on any other placement.")] = None,
    backend: Annotated[str | None, Option(metavar="NAME", help="The backend that must hold the weights.")] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="expect.KEY=VALUE", help="A further expectation, as in a recipe. Repeatable."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Give the placement and any failure from a log that someone else made.

    Example: docker logs llama 2>&1 | llama-harness explain - --expect full --set expect.device=H100
    """
    import sys

    from harness import api
    from harness.reports.screens import run

    with reporting_errors(as_json):
        source = sys.stdin.buffer if log == "-" else log
        found = api.explain(source, expect=expect and expect.value, backend=backend, overrides=overrides or ())
    print_screen(run.of_explanation(found, expected=bool(expect or backend or overrides)), as_json)
    if as_json:
        print_json(found.model_dump(mode="json"))
    raise typer.Exit(VERDICT_EXITS[found.verdict])
