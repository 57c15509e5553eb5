"""The `verify` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from harness.cli import options, progress
from harness.cli.output import reporting_errors
from harness.cli.recorded import conclude


def verify(
    recipe: options.RecipeName = "cpu",
    model: options.Model = None,
    pin: options.Pin = None,
    source: options.Source = None,
    bin_dir: options.BinDir = None,
    overrides: options.Overrides = None,
    deep: options.Deep = False,
    keep_serving: options.KeepServing = False,
    trust_record: Annotated[
        bool, typer.Option("--trust-record", help="Repeat even a record that can run programs.")
    ] = False,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Build llama.cpp, run a prompt, prove where the model ran, and write a record.

    Example: llama-harness verify vulkan --model model.gguf --set expect.device=Radeon
    """
    from harness.commands.verify import verify as run
    from harness.recipe.load import load_recipe

    load = partial(
        load_recipe,
        model=model,
        pin=pin,
        source=source,
        overrides=overrides or (),
        deep=deep,
        trust_record=trust_record,
    )
    with reporting_errors(as_json):
        command = partial(
            run, recipe, logs, progress.for_stderr(), load=load, bin_dir=bin_dir, keep_serving=keep_serving
        )
        conclude(command, logs, as_json)
