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
    quantize: Annotated[
        list[str] | None, Option(metavar="TYPES", help="Quantize it, as to Q4_K_M or Q4_K_M,Q8_0.")
    ] = None,
    output: Annotated[
        Path | None, options.output("--output", "Copy the GGUF to this file, or into this folder.", may_be_folder=True)
    ] = None,
    pin: options.Pin = None,
    source: options.Source = None,
    bin_dir: options.BinDir = None,
    image: options.Image = None,
    wheel: options.Wheel = None,
    python: options.Python = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Print a model's identity and lineage. Safetensors are converted first, with the CPU build's tools.

    Example: llama-harness model model.tar --quantize Q4_K_M --output model.gguf
    """
    from harness.commands.model import make_model, make_models
    from harness.recipe.load import artifact_overrides, load_recipe
    from harness.reports.screens import run

    overrides = [*artifact_overrides(bin_dir=bin_dir, image=image, wheel=wheel, python=python), *(overrides or ())]
    with reporting_errors(as_json):
        kinds = dict.fromkeys(kind.strip() for each in quantize or () for kind in each.split(",") if kind.strip())
        changes = [[f"model.quantize={kind}", *overrides] for kind in kinds] or [overrides]
        recipes = [load_recipe("cpu", model=path, pin=pin, source=source, overrides=each) for each in changes]
        shown = progress.for_stderr()
        made = make_models(recipes, output, shown) if len(recipes) > 1 else [make_model(recipes[0], output, shown)]
    if as_json:
        data = [each.model_dump(mode="json") for each in made]
        print_json({"models": data} if len(made) > 1 else data[0])
    for identity in () if as_json else made:
        print_screen(run.of_model(identity), as_json)
