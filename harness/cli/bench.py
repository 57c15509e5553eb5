"""The `bench` command."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from harness.cli import options, progress
from harness.cli.options import Callers
from harness.cli.output import reporting_errors
from harness.cli.recorded import conclude
from harness.errors import UsageError

if TYPE_CHECKING:
    from collections.abc import Iterator


def bench(
    recipe: options.RecipeName = "cpu",
    sweep: Annotated[
        list[str] | None,
        Option(metavar="NAME=A,B", help="Measure each value of a setting, or of env.VARIABLE. Repeatable."),
    ] = None,
    server: Annotated[bool, Option("--server", help="Measure llama-server, with 1, 2, 4... callers.")] = False,
    callers: Callers = None,
    quants: Annotated[str | None, Option(metavar="TYPES", help="Compare quantizations, as Q4_K_M,Q8_0.")] = None,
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
    """Measure prefill and decode, each speed with its conditions and a verified placement.

    Example: llama-harness bench cuda --model model.gguf --sweep flash_attention=on,off --set bench.decode.depths=0,2048
    """
    from harness.commands.bench import bench as run
    from harness.recipe.for_commands import load_for_measuring
    from harness.recipe.load import artifact_overrides

    overrides = [*artifact_overrides(bin_dir=bin_dir, image=image, wheel=wheel, python=python), *(overrides or ())]
    with reporting_errors(as_json):
        changes = [*overrides, *_swept(sweep or []), *([f"bench.quants={quants}"] if quants else ())]
        load = partial(load_for_measuring, server=server or None, callers=callers)
        resolved = load(recipe, model=model, pin=pin, source=source, overrides=changes)
        conclude(partial(run, resolved, logs, progress.for_stderr()), logs, as_json, {"bench.csv": csv})


def _swept(sweeps: list[str]) -> Iterator[str]:
    for sweep in sweeps:
        name, _, values = sweep.partition("=")
        if not (name and values):
            raise UsageError(f"--sweep {sweep}: not NAME=A,B", "Write it like --sweep threads=2,4,8.")
        yield f"bench.sweep.{name.removeprefix('run.')}={values}"
