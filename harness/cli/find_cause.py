"""The commands that find a cause: in a log, between two runs, or among commits."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options
from harness.cli.options import RUN_HELP, RecipeFlags, Rounds, Threshold
from harness.cli.output import conclude, finish, print_result
from harness.errors import VERDICT_EXITS

_ON = "build, placement, output, score, speed, or a part or change of `compare`. By default, what is wrong with --bad."


def explain(
    log: Annotated[str, Argument(metavar="LOG", help="A log of a run or a build, or - for standard input.")],
    expect: options.Expect = None,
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
    from harness import api
    from harness.reports.screens.run import of_explanation

    source = sys.stdin.buffer if log == "-" else log
    found = api.explain(source, expect=expect and expect.value, backend=backend, overrides=overrides or ())
    screen = of_explanation(found, expected=bool(expect or backend or overrides))
    finish(found, [screen], as_json, VERDICT_EXITS[found.verdict])


def diff(
    a: Annotated[Path, Argument(metavar="A", help=RUN_HELP)],
    b: Annotated[Path, Argument(metavar="B", help="Another.")],
    as_json: options.Json = False,
) -> None:
    """Say what changed between two runs, the important things first.

    Example: llama-harness diff logs/last-week logs/today
    """
    from harness.records.diff import diff, load_to_compare
    from harness.release.screens import of_diff

    first, second = load_to_compare(a), load_to_compare(b)
    found = diff(first, second)
    print_result({"a": first.id, "b": second.id, "differences": found}, [of_diff(first.id, second.id, found)], as_json)


def bisect(
    good: Annotated[str, Option(metavar="REF", help="An older commit, tag, branch or pin that works.")],
    bad: Annotated[str, Option(metavar="REF", help="A later one that does not.")],
    recipe: options.RecipeName = "cpu",
    line: options.Line = None,
    on: Annotated[str | None, Option(metavar="WHAT", help=_ON)] = None,
    rounds: Rounds = None,
    threshold: Threshold = 5,
    model: options.Model = None,
    source: options.Source = None,
    overrides: options.Overrides = None,
    trust_record: options.TrustRecord = False,
    csv: options.Csv = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Find the first commit at which a recipe fails or slows down. After a stop, the same command goes on.

    Example: llama-harness bisect vulkan --good v0.7.0 --bad master --on placement --source ~/src/llama.cpp
    """
    from harness.commands.bisect import bisect
    from harness.commands.compare import LOOKS, CompareSettings
    from harness.recipe.for_commands import BRIEF

    flags = RecipeFlags(model, source=source, overrides=overrides).with_line(line)
    loaded = flags.load_for_measuring(recipe, defaults=BRIEF, trust_record=trust_record)
    settings = CompareSettings((rounds or LOOKS[0],), threshold / 100)
    command = partial(bisect, loaded, refs=[good, bad], on=on and (on if "." in on else on.lower()), settings=settings)
    conclude(command, logs, as_json, {"bisect.csv": csv})
