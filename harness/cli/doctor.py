"""The `doctor` command."""

from typing import Annotated

import typer
from typer import Argument

from harness.backends import BACKENDS
from harness.cli import options, progress
from harness.cli.output import print_json, print_screen, reporting_errors
from harness.errors import Exit


def doctor(
    recipe: Annotated[str | None, Argument(metavar="[RECIPE]", help="Without one, all six backends.")] = None,
    model: options.Model = None,
    pin: options.Pin = None,
    source: options.Source = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Say what this host can build and run, and how to get what is missing.

    Example: llama-harness doctor cuda --set build.options.CMAKE_CUDA_ARCHITECTURES=90
    """
    from harness.commands.doctor import diagnose
    from harness.recipe.load import load_recipe
    from harness.reports.screens import doctor

    with reporting_errors(as_json):
        names = [recipe] if recipe else list(BACKENDS)
        recipes = [load_recipe(name, model=model, pin=pin, source=source, overrides=overrides or ()) for name in names]
        with progress.for_stderr().step("Probing"):
            diagnosis = diagnose(recipes)
    if as_json:
        print_json(diagnosis.model_dump(mode="json"))
    else:
        for screen in doctor.screens(diagnosis, in_full=bool(recipe)):
            print_screen(screen, as_json)
    if not any(each.can_build and each.can_run for each in diagnosis.recipes):
        raise typer.Exit(Exit.PREREQUISITE)
