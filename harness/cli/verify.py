"""The `verify` command."""

from functools import partial
from pathlib import Path

from harness.cli import options, progress
from harness.cli.output import reporting_errors
from harness.cli.recorded import conclude


def verify(
    recipe: options.RecipeName = "cpu",
    model: options.Model = None,
    pin: options.Pin = None,
    source: options.Source = None,
    bin_dir: options.BinDir = None,
    image: options.Image = None,
    wheel: options.Wheel = None,
    python: options.Python = None,
    overrides: options.Overrides = None,
    deep: options.Deep = False,
    keep_serving: options.KeepServing = False,
    trust_record: options.TrustRecord = False,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Build llama.cpp, run a prompt, prove where the model ran, and write a record.

    Example: llama-harness verify vulkan --model model.gguf --set expect.device=Radeon
    """
    from harness.commands.verify import verify as run
    from harness.recipe.load import artifact_overrides, load_recipe

    overrides = [*artifact_overrides(bin_dir=bin_dir, image=image, wheel=wheel, python=python), *(overrides or ())]
    load = partial(
        load_recipe,
        model=model,
        pin=pin,
        source=source,
        overrides=overrides,
        deep=deep,
        trust_record=trust_record,
    )
    with reporting_errors(as_json):
        command = partial(run, recipe, logs, progress.for_stderr(), load=load, keep_serving=keep_serving)
        conclude(command, logs, as_json)
