"""The `build` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from harness.backends import is_on
from harness.cli import options, progress
from harness.cli.output import reporting_errors
from harness.cli.recorded import conclude
from harness.errors import UsageError


def build(
    recipe: options.RecipeName,
    model: options.Model = None,
    pin: options.Pin = None,
    source: options.Source = None,
    bin_dir: options.BinDir = None,
    overrides: options.Overrides = None,
    deep: options.Deep = False,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Pack the binaries and the record as a .tar.gz.")
    ] = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Fetch and build, and run nothing: for builders without a GPU.

    Example: llama-harness build vulkan --set build.options.GGML_NATIVE=OFF
    """
    from harness.commands import verify as flow
    from harness.recipe.load import load_recipe
    from harness.records.recorder import Attempt
    from harness.subjects import archive
    from harness.subjects.folder import check_bin_dir

    with reporting_errors(as_json):
        resolved = load_recipe(recipe, model=model, pin=pin, source=source, overrides=overrides or (), deep=deep)
        if export and (bin_dir or export.is_dir()):
            raise UsageError("--export packs a build from source into a file", "Name a file, and leave out --bin-dir.")
        work = partial(flow.build_only, bin_dir=bin_dir and check_bin_dir(bin_dir))
        attempt = Attempt(resolved, "build", logs, progress.for_stderr())
        if export and is_on(resolved.build.options.get("GGML_NATIVE", "ON")):
            attempt.notice("This pack is for this host's kind of CPU. For others, set build.options.GGML_NATIVE=OFF.")
        try:
            conclude(attempt, work, logs, as_json)
        finally:
            if export and attempt.record.verdict == "pass":
                with attempt.step(f"Packing {export}"):
                    archive.export(attempt.record, attempt.folder, export)
