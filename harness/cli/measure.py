"""The commands that measure speeds."""

from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options
from harness.cli.options import RecipeFlags, Rounds, Threshold
from harness.cli.output import conclude
from harness.errors import UsageError

Callers = Annotated[int | None, Option(metavar="N", min=1, max=256, help="The most callers at once. The default is 4.")]


class Aim(StrEnum):
    decode = "decode"
    prefill = "prefill"
    server = "server"


def bench(
    recipe: options.RecipeName = "cpu",
    sweep: Annotated[
        list[str] | None,
        Option(metavar="NAME=A,B", help="Measure each value of a setting, or of env.VARIABLE. Repeatable."),
    ] = None,
    server: Annotated[bool, Option("--server", help="Measure llama-server, with 1, 2, 4... callers.")] = False,
    callers: Callers = None,
    quants: Annotated[str | None, Option(metavar="TYPES", help="Compare quantizations, as Q4_K_M,Q8_0.")] = None,
    *,
    flags: RecipeFlags,
    csv: options.Csv = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Measure prefill and decode, each speed with its conditions and a verified placement.

    Example: llama-harness bench cuda --model model.gguf --sweep flash_attention=on,off --set bench.decode.depths=0,2048
    """
    from harness.commands.bench import bench

    changes = [*_swept(sweep or []), *([f"bench.quants={quants}"] if quants else ())]
    loaded = flags.load_for_measuring(recipe, last=changes, server=server or None, callers=callers)
    conclude(partial(bench, loaded), logs, as_json, {"bench.csv": csv})


def _swept(sweeps: list[str]) -> Iterator[str]:
    for sweep in sweeps:
        name, _, values = sweep.partition("=")
        if not (name and values):
            raise UsageError(f"--sweep {sweep}: not NAME=A,B", "Write it like --sweep threads=2,4,8.")
        yield f"bench.sweep.{name.removeprefix('run.')}={values}"


def tune(
    recipe: options.RecipeName = "cpu",
    aim: Annotated[Aim, Option(case_sensitive=False, help="The speed to make the most of.")] = Aim.decode,
    budget: Annotated[int, Option(metavar="SECONDS", min=1, help="The time for trials, after the build.")] = 300,
    callers: Callers = None,
    output: Annotated[Path | None, options.output("--output", "Copy the tuned recipe here.")] = None,
    *,
    flags: RecipeFlags,
    csv: options.Csv = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Find the best settings for this host and model, and write a recipe and a llama-server command line.

    Example: llama-harness tune cuda --model model.gguf --set run.context=16384 --output tuned.yaml
    """
    from harness.commands.tune import RECIPE, tune
    from harness.recipe.for_commands import BRIEF

    if callers and aim != Aim.server:
        raise UsageError("--callers belongs to --aim server", "Add that, or leave it out.")
    if output and output.exists():
        raise UsageError(f"{output} exists", "Remove it, or choose another --output.")
    loaded = flags.load_for_measuring(recipe, server=aim == Aim.server, callers=callers, defaults=BRIEF)
    conclude(partial(tune, loaded, aim=aim.value, budget=budget), logs, as_json, {"bench.csv": csv, RECIPE: output})


def compare(
    a: Annotated[str, Argument(metavar="A", help="A recipe, or a pin or full commit hash for --recipe.")],
    b: Annotated[str, Argument(metavar="B", help="The same: what would take A's place.")],
    line: options.Line = None,
    parts: Annotated[
        str | None, Option(metavar="NAMES", help="Compare only these, such as speed or flags,api.")
    ] = None,
    output: Annotated[Path | None, options.output("--output", "Copy the answer here, as .html or .md.")] = None,
    recipe: Annotated[str, Option("--recipe", metavar="RECIPE", help="The recipe for a side that is a pin.")] = "cpu",
    set_a: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="As --set, for A alone.")] = None,
    set_b: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="As --set, for B alone.")] = None,
    bin_dir_b: Annotated[list[Path] | None, Option(metavar="DIR", help="As --bin-dir, for B alone.")] = None,
    rounds: Rounds = None,
    threshold: Threshold = 5,
    *,
    flags: RecipeFlags,
    csv: options.Csv = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Can B take the place of A? Compares flags, defaults, the API, outputs, memory and speed.

    Example: llama-harness compare v0.7.0 default --recipe cuda --output upgrade.html -- llama-server -m model.gguf
    """
    from harness.commands.compare import LOOKS, CompareSettings, compare
    from harness.recipe.for_commands import BRIEF, names_a_pin
    from harness.recipe.load import artifact_overrides
    from harness.reports.pages import HTML, MARKDOWN

    page = {".html": HTML, ".htm": HTML, ".md": MARKDOWN}.get(output.suffix.lower()) if output else HTML
    if page is None:
        raise UsageError(f"--output {output}: neither HTML nor Markdown", "End the name in .html or .md.")
    recipes, flags = [], flags.with_line(line).with_set(compare__parts=parts)
    for side, own in ((a, set_a or []), (b, [*artifact_overrides(bin_dir=bin_dir_b), *(set_b or ())])):
        name, given = (recipe, replace(flags, pin=side)) if names_a_pin(side) else (side, flags)
        recipes.append(given.load_for_measuring(name, last=own, defaults=BRIEF))
    settings = CompareSettings((rounds,) if rounds else LOOKS, threshold / 100)
    conclude(partial(compare, recipes, settings=settings), logs, as_json, {"compare.csv": csv, page: output})
