"""The `bisect` command."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from harness.cli import options, progress
from harness.cli.options import LOOKS, Rounds, Threshold
from harness.cli.output import reporting_errors
from harness.cli.recorded import conclude


class On(StrEnum):
    build = "build"
    placement = "placement"
    output = "output"
    score = "score"
    speed = "speed"


def bisect(
    good: Annotated[str, Option(metavar="REF", help="An older commit, tag, branch or pin that works.")],
    bad: Annotated[str, Option(metavar="REF", help="A later one that does not.")],
    recipe: options.RecipeName = "cpu",
    on: Annotated[On | None, Option(case_sensitive=False, help="By default, whatever is wrong with --bad.")] = None,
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
    from harness.commands.bisect import Range
    from harness.commands.bisect import bisect as run
    from harness.commands.compare import CompareSettings
    from harness.recipe.for_commands import BRIEF, load_for_measuring

    with reporting_errors(as_json):
        resolved = load_for_measuring(
            recipe, defaults=BRIEF, model=model, source=source, overrides=overrides or (), trust_record=trust_record
        )
        asked, settings = (
            Range(good, bad, on.value if on else None),
            CompareSettings((rounds or LOOKS[0],), threshold / 100),
        )
        conclude(
            partial(run, resolved, logs, progress.for_stderr(), asked, settings), logs, as_json, {"bisect.csv": csv}
        )
