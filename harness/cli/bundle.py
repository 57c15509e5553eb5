"""The `bundle` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options, progress
from harness.cli.output import print_json, print_screen, reporting_errors


def bundle(
    recipes: Annotated[list[str], Argument(metavar="RECIPE...", help="Shipped names or YAML files.")],
    output: Annotated[Path, options.output("--output", "The bundle: a zip file that Python can run.")],
    platform: Annotated[
        str | None, Option(metavar="NAME", help="linux-x86_64, linux-aarch64 or macos-arm64. By default, this host's.")
    ] = None,
    python_version: Annotated[
        str | None, Option(metavar="3.N", help="The target's Python. By default, this one.")
    ] = None,
    have: Annotated[
        Path | None, Option(metavar="FILE", help="What `pip list` prints on the target. Those wheels are left out.")
    ] = None,
    with_models: Annotated[bool, Option("--with-models", help="Add each recipe's model, as a GGUF.")] = False,
    model: options.Model = None,
    pin: options.Pin = None,
    source: options.Source = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Write one file with the harness, its wheels and the pinned source, for a machine without a network.

    Example: llama-harness bundle cuda --output cuda.pyz --platform linux-aarch64 --python-version 3.12
    """
    from harness.bundles.wheels import read_installed, target_for
    from harness.commands.bundle import write_bundle
    from harness.recipe.load import load_recipe
    from harness.release.screens import of_bundle

    with reporting_errors(as_json):
        target, installed = target_for(platform, python_version), read_installed(have) if have else {}
        loaded = [load_recipe(name, model=model, pin=pin, source=source, overrides=overrides or ()) for name in recipes]
        made = write_bundle(loaded, output, target, installed, with_models, progress.for_stderr())
    print_screen(of_bundle(made), as_json)
    if as_json:
        print_json(made.model_dump(mode="json"))
