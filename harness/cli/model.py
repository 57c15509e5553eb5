"""The `model` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options, progress
from harness.cli.output import print_json, print_screen, reporting_errors


def model(
    path: Annotated[
        str,
        Argument(metavar="PATH", help="A GGUF, a safetensors folder, a model.tar, hf:ORG/NAME[@REVISION] or canary."),
    ],
    quantize: Annotated[str | None, Option(metavar="TYPE", help="Quantize it, as to Q4_K_M.")] = None,
    output: Annotated[Path | None, Option("--output", metavar="FILE", help="Copy the GGUF here.")] = None,
    pin: options.Pin = None,
    source: options.Source = None,
    bin_dir: options.BinDir = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Print a model's identity and lineage. Safetensors are converted first, with the CPU build's tools.

    Example: llama-harness model model.tar --quantize Q4_K_M --output model.gguf
    """
    from harness.commands.model import make_model
    from harness.recipe.load import load_recipe
    from harness.reports.screens import run

    with reporting_errors(as_json):
        changes = [*([f"model.quantize={quantize}"] if quantize else ()), *(overrides or ())]
        recipe = load_recipe("cpu", model=path, pin=pin, source=source, overrides=changes)
        identity = make_model(recipe, bin_dir, output, progress.for_stderr())
    if as_json:
        print_json(identity.model_dump(mode="json"))
    else:
        print_screen(run.of_model(identity), as_json)
