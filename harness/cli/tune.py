"""The `tune` command."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from harness.cli import options, progress
from harness.cli.options import Callers
from harness.cli.output import reporting_errors
from harness.cli.recorded import conclude
from harness.errors import UsageError


class Aim(StrEnum):
    decode = "decode"
    prefill = "prefill"
    server = "server"


def tune(
    recipe: options.RecipeName = "cpu",
    aim: Annotated[Aim, Option(case_sensitive=False, help="The speed to make the most of.")] = Aim.decode,
    budget: Annotated[int, Option(metavar="SECONDS", min=1, help="The time for trials, after the build.")] = 300,
    callers: Callers = None,
    output: Annotated[Path | None, options.output("--output", "Copy the tuned recipe here.")] = None,
    model: options.Model = None,
    pin: options.Pin = None,
    source: options.Source = None,
    bin_dir: options.BinDir = None,
    image: options.Image = None,
    wheel: options.Wheel = None,
    python: options.Python = None,
    overrides: options.Overrides = None,
    csv: options.Csv = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Find the best settings for this host and model, and write a recipe and a llama-server command line.

    Example: llama-harness tune cuda --model model.gguf --set run.context=16384 --output tuned.yaml
    """
    from harness.commands.tune import RECIPE
    from harness.commands.tune import tune as run
    from harness.recipe.for_commands import BRIEF, load_for_measuring
    from harness.recipe.load import artifact_overrides

    overrides = [*artifact_overrides(bin_dir=bin_dir, image=image, wheel=wheel, python=python), *(overrides or ())]
    with reporting_errors(as_json):
        if callers and aim != Aim.server:
            raise UsageError("--callers belongs to --aim server", "Add that, or leave it out.")
        if output and output.exists():
            raise UsageError(f"{output} exists", "Remove it, or choose another --output.")
        load = partial(load_for_measuring, server=aim == Aim.server, callers=callers, defaults=BRIEF)
        resolved = load(recipe, model=model, pin=pin, source=source, overrides=overrides)
        command = partial(run, resolved, logs, progress.for_stderr(), aim=aim.value, budget=budget)
        conclude(command, logs, as_json, {"bench.csv": csv, RECIPE: output})
