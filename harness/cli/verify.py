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
    from harness.commands import verify as flow
    from harness.recipe.from_record import is_record
    from harness.recipe.load import load_recipe
    from harness.recipe.server_inputs import read_inputs
    from harness.records.recorder import Attempt
    from harness.records.store import load_record
    from harness.schema.server_settings import ServerSettings
    from harness.subjects.folder import check_bin_dir

    with reporting_errors(as_json):
        resolved = load_recipe(
            recipe, model=model, pin=pin, source=source, overrides=overrides or (), deep=deep, trust_record=trust_record
        )
        earlier = load_record(recipe) if is_record(Path(recipe)) else None
        if keep_serving and resolved.server is None:
            resolved = resolved.model_copy(update={"server": ServerSettings()})
        inputs = read_inputs(resolved)
        work = partial(
            flow.verify, bin_dir=bin_dir and check_bin_dir(bin_dir), inputs=inputs, keep_serving=keep_serving
        )
        attempt = Attempt(resolved, "verify", logs, progress.for_stderr(), inputs.api_key)
        attempt.repeats = earlier
        conclude(attempt, work, logs, as_json)
