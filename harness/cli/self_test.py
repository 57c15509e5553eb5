"""The `self-test` command."""

from pathlib import Path

import typer

from harness.cli import options, progress
from harness.cli.output import print_json, print_screen, reporting_errors
from harness.errors import Exit


def self_test(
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
    """Prove the harness on this host: the recipe must pass, and runs with planted faults must fail.

    Example: llama-harness self-test cuda --deep
    """
    from harness.commands.self_test import self_test as run
    from harness.recipe.load import artifact_overrides, load_recipe
    from harness.reports.screens.self_test import of_self_test

    overrides = [*artifact_overrides(bin_dir=bin_dir, image=image, wheel=wheel, python=python), *(overrides or ())]
    with reporting_errors(as_json):
        loaded = load_recipe(
            recipe, overrides=overrides, deep=deep, trust_record=trust_record, model=model, pin=pin, source=source
        )
        try:
            found = run(loaded, logs, progress.for_stderr(), keep_serving=keep_serving)
        except KeyboardInterrupt:
            raise typer.Exit(Exit.INTERRUPTED) from None
    print_screen(of_self_test(found), as_json)
    if as_json:
        print_json(found.model_dump(mode="json"))
    raise typer.Exit(found.exit_code)
