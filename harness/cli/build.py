"""The `build` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

from harness.cli import options, progress
from harness.cli.output import reporting_errors
from harness.cli.recorded import conclude


def build(
    recipe: options.RecipeName,
    model: options.Model = None,
    pin: options.Pin = None,
    source: options.Source = None,
    bin_dir: options.BinDir = None,
    image: options.Image = None,
    wheel: options.Wheel = None,
    python: options.Python = None,
    overrides: options.Overrides = None,
    deep: options.Deep = False,
    export: Annotated[
        Path | None,
        options.output(
            "--export", "Write a .tar.gz with the binaries, licences and record; or the wheel.", may_be_folder=True
        ),
    ] = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Fetch and build, and run nothing: for builders without a GPU.

    Example: llama-harness build portable --export llama.tar.gz
    """
    from harness.commands.build import build as run
    from harness.recipe.load import artifact_overrides, load_recipe

    overrides = [*artifact_overrides(bin_dir=bin_dir, image=image, wheel=wheel, python=python), *(overrides or ())]
    with reporting_errors(as_json):
        resolved = load_recipe(recipe, model=model, pin=pin, source=source, overrides=overrides, deep=deep)
        conclude(partial(run, resolved, logs, progress.for_stderr(), export=export), logs, as_json)
