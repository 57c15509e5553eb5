"""The `compare` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options, progress
from harness.cli.options import LOOKS, Rounds, Threshold
from harness.cli.output import reporting_errors
from harness.cli.recorded import conclude


def compare(
    a: Annotated[str, Argument(metavar="A", help="A recipe, or a pin or full commit hash for --recipe.")],
    b: Annotated[str, Argument(metavar="B", help="The same. The ratio is B's speed over A's.")],
    recipe: Annotated[str, Option("--recipe", metavar="RECIPE", help="The recipe for a side that is a pin.")] = "cpu",
    set_a: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="As --set, for A alone.")] = None,
    set_b: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="As --set, for B alone.")] = None,
    bin_dir_b: Annotated[list[Path] | None, Option(metavar="DIR", help="As --bin-dir, for B alone.")] = None,
    rounds: Rounds = None,
    threshold: Threshold = 5,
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
    """Measure two recipes or pins in turns. It exits 1 if B is slower, and 4 if that cannot be told.

    Example: llama-harness compare default v0.7.0 --recipe cuda --model model.gguf
    """
    from harness.commands.compare import CompareSettings
    from harness.commands.compare import compare as run
    from harness.recipe.for_commands import BRIEF, load_for_measuring, names_a_pin
    from harness.recipe.load import artifact_overrides

    overrides = [*artifact_overrides(bin_dir=bin_dir, image=image, wheel=wheel, python=python), *(overrides or ())]
    with reporting_errors(as_json):
        recipes = [
            load_for_measuring(
                recipe if names_a_pin(name) else name,
                defaults=BRIEF,
                model=model,
                pin=name if names_a_pin(name) else pin,
                source=source,
                overrides=[*overrides, *(own or ())],
            )
            for name, own in ((a, set_a), (b, [*artifact_overrides(bin_dir=bin_dir_b), *(set_b or ())]))
        ]
        settings = CompareSettings((rounds,) if rounds else LOOKS, threshold / 100)
        command = partial(run, recipes, logs, progress.for_stderr(), settings)
        conclude(command, logs, as_json, {"compare.csv": csv})
