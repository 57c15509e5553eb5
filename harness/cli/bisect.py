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
from harness.errors import UsageError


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
    csv: options.Csv = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Find the first commit at which a recipe fails or slows down. After a stop, the same command goes on.

    Example: llama-harness bisect vulkan --good v0.7.0 --bad master --on placement --source ~/src/llama.cpp
    """
    from harness.commands import bisect as flow
    from harness.commands.compare import CompareSettings
    from harness.recipe import pins
    from harness.recipe.for_bench import BRIEF, load_for_measuring, names_a_pin
    from harness.recipe.server_inputs import read_inputs
    from harness.records.recorder import Attempt
    from harness.schema.recipe import UPSTREAM

    with reporting_errors(as_json):
        resolved = load_for_measuring(recipe, defaults=BRIEF, model=model, source=source, overrides=overrides or ())
        if on == On.score and not (resolved.server and resolved.server.held_out):
            raise UsageError("--on score needs a held-out set", "Give the recipe a server.held_out section.")
        rules = CompareSettings((rounds or LOOKS[0],), threshold / 100)
        if on in (None, On.speed):
            rules.check(resolved)
        good, bad = (pins.find(name, Path.cwd()).commit if names_a_pin(name) else name for name in (good, bad))
        place = next((each for each in resolved.source.from_ if isinstance(each, str)), UPSTREAM)
        inputs = read_inputs(resolved)
        work = partial(
            flow.bisect,
            asked=flow.Range(place, good, bad, on.value if on else None),
            inputs=inputs,
            rules=rules,
        )
        attempt = Attempt(resolved, "bisect", logs, progress.for_stderr(), inputs.api_key)
        conclude(attempt, work, logs, as_json, {"bisect.csv": csv})
