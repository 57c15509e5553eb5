"""The `build` command: fetch and build, and run nothing."""

from contextlib import ExitStack
from pathlib import Path

from harness.backends import is_on
from harness.commands.pipeline import install, model_steps, programs_to_measure
from harness.errors import UsageError
from harness.records.recorder import Recorder
from harness.schema.build import QUANTIZE, SERVER, TOKENIZE
from harness.schema.recipe import CANARY, Recipe
from harness.schema.record import CellMark, Record
from harness.subjects import archive
from harness.subjects.base import Request
from harness.subjects.choose import subject_for
from harness.system.progress import Progress


def build(
    recipe: Recipe,
    logs: Path,
    progress: Progress,
    *,
    bin_dir: Path | None = None,
    export: Path | None = None,
    cell: CellMark | None = None,
) -> Record:
    if export and (bin_dir or export.is_dir()):
        raise UsageError("--export packs a build from source into a file", "Name a file, and leave out --bin-dir.")
    subject = subject_for(bin_dir)
    recorder = Recorder("build", recipe, logs, progress, subject=subject.kind, cell=cell)
    if export and is_on(recipe.build.options.get("GGML_NATIVE", "ON")):
        notice = "This pack is for this host's kind of CPU. For others, set build.options.GGML_NATIVE=OFF."
        recorder.progress.notice(notice)
    with ExitStack() as held:

        def work() -> None:
            install(recorder, subject, Request(recipe, _programs(recipe), recorder.folder.root, will_run=False), held)

        record = recorder.run(work)
        if export and record.verdict == "pass":
            with progress.step(f"Packing {export}"):
                archive.export(record, recorder.folder.root, export)
    return record


def _programs(recipe: Recipe) -> list[str]:
    """Return all that `verify` may need for this recipe. The model is not looked at, so it may be any kind."""
    model = recipe.model
    may_be_weights = model.original or not (model.path == CANARY or str(model.path).lower().endswith(".gguf"))
    wanted = {QUANTIZE: model.quantize, TOKENIZE: may_be_weights, SERVER: recipe.server}
    of_steps = [program for step in model_steps(recipe) for program in step.programs]
    return [*of_steps, *programs_to_measure(recipe.bench), *(name for name, needed in wanted.items() if needed)]
