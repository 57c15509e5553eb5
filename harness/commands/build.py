"""The `build` command: fetch and build, and run nothing."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from harness.backends import is_on
from harness.builds.source import ensure_source, tree_for
from harness.commands.pipeline import install, model_steps, programs_to_measure, recorder_for
from harness.errors import UsageError
from harness.features.artifacts import pack
from harness.features.artifacts.base import Request
from harness.features.artifacts.choose import subject_for
from harness.schema.build import COMPLETION, IMATRIX, QUANTIZE, SERVER, TOKENIZE, Artifact
from harness.schema.recipe import CANARY, Recipe
from harness.schema.record import CellMark, Record
from harness.system import cache, files
from harness.system.progress import SILENT, Progress
from harness.verdicts.recorder import Recorder


def build(
    recipe: Recipe, logs: Path, progress: Progress, *, export: Path | None = None, cell: CellMark | None = None
) -> Record:
    if export and (recipe.artifact or (export.is_dir() and not recipe.build.wheel)):
        raise UsageError("--export packs a build from source into a file", "Name a file, and leave out --bin-dir.")
    recorder = recorder_for("build", recipe, subject := subject_for(recipe), logs, progress, cell=cell)
    if export and is_on(recipe.build.options.get("GGML_NATIVE", "ON")) and not recipe.build.backends:
        recorder.progress.notice("This build is for this host's kind of CPU. The `portable` recipe builds for any.")
    with ExitStack() as held:

        def work() -> None:
            request = Request(recipe, _programs(recipe), recorder.folder.root, will_run=False, starts_programs=False)
            install(recorder, subject, request, held)

        record = recorder.run(work)
        if not (export and record.verdict == "pass"):
            return record
        with progress.step(f"Writing {export}"):
            if recipe.build.wheel:
                _copy_wheel(recipe, export, recorder)
                return record
            pack.export(record, recorder.folder.root, _licences(recipe, held, progress), export)
        return recorder.amend(record, Artifact(kind="archive", name=export.name, sha256=files.sha256(export)))


def _licences(recipe: Recipe, held: ExitStack, progress: Progress) -> dict[str, Path]:
    held.enter_context(cache.using(tree_for(recipe.source.commit)))
    tree = ensure_source(recipe.source, progress)
    found = (*tree.glob("LICENSE*"), *tree.glob("licenses/*"), *tree.glob("vendor/*/LICENSE*"))
    return {str(path.relative_to(tree)): path for path in sorted(found) if path.is_file()}


def _copy_wheel(recipe: Recipe, export: Path, recorder: Recorder) -> None:
    """pip wants a wheel's own name, so any path that does not end in .whl is taken for a folder."""
    from harness.builds.cached_build import built

    with built(recipe, (), recorder.folder.root, SILENT) as binaries:
        wheel = binaries.wheel
        target = export if export.suffix == ".whl" else export / wheel.name
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(target) as scratch:
            shutil.copyfile(wheel, scratch)


def _programs(recipe: Recipe) -> list[str]:
    """Without targets, return all that `verify` may need. The model is not looked at, so it may be any kind."""
    if recipe.build.targets:
        return []
    model = recipe.model
    may_be_weights = model.original or not (model.path == CANARY or str(model.path).lower().endswith(".gguf"))
    is_own = model.path != CANARY
    wanted = {
        QUANTIZE: model.quantize,
        IMATRIX: model.imatrix,
        TOKENIZE: may_be_weights,
        SERVER: recipe.server or is_own,
        COMPLETION: is_own,
    }
    of_steps = [program for step in model_steps(recipe) for program in step.programs]
    return [*of_steps, *programs_to_measure(recipe.bench), *(name for name, needed in wanted.items() if needed)]
