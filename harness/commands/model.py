"""The `model` command: a GGUF from what the user has, and its identity."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from harness.checks.outcome import Outcome
from harness.errors import Exit, HarnessError, StageError, UsageError, as_harness_error
from harness.features.artifacts.base import Subject
from harness.features.artifacts.choose import subject_for
from harness.features.originals.checks.tokenizer import NAME, judge_settings, judge_tokenizer
from harness.features.originals.checks.weights import judge_named_hash, judge_weights
from harness.features.originals.tokenizer import compare_settings, compare_tokenizer
from harness.features.originals.weights import examine_weights
from harness.features.run.prepare_model import ModelPreparer
from harness.models.derived import need_room
from harness.models.gguf_file import Model, enforce
from harness.programs.clean_environment import sandbox
from harness.schema.model import ModelIdentity
from harness.schema.recipe import Recipe
from harness.system import files
from harness.system.progress import Progress


class UndecidedError(HarnessError):
    """A check could not tell. A command that writes no record has no other way to say so."""

    exit_code = Exit.INCONCLUSIVE


def make_model(recipe: Recipe, output: Path | None, progress: Progress) -> ModelIdentity:
    """Return the identity of the GGUF. No record is written, and the logs are kept only after a failure."""
    if output and output.exists() and not output.is_dir():
        raise UsageError(f"{output} exists", "Remove it, or choose another --output.")
    if output and not output.parent.is_dir():
        raise UsageError(f"the folder {output.parent} does not exist", "Make it, or choose another --output.")
    subject = subject_for(recipe)
    logs = Path(tempfile.mkdtemp(prefix="llama-harness-"))
    try:
        with ExitStack() as held:
            identity = _make_model(ModelPreparer(recipe, logs, progress, held), subject, output)
    except (HarnessError, OSError) as caught:
        error = as_harness_error(caught)
        error.hint += f" The logs are in {logs}." if any(logs.iterdir()) else ""
        raise error from caught.__cause__
    finally:
        with suppress(OSError):  # not empty
            logs.rmdir()
    shutil.rmtree(logs, ignore_errors=True)
    return identity


def make_models(recipes: Sequence[Recipe], output: Path | None, progress: Progress) -> list[ModelIdentity]:
    """Several quantizations are copied into the folder `output`, under their own names."""
    if output and len(recipes) > 1:
        if output.is_file() or output.suffix.lower() == ".gguf":
            raise UsageError(f"--output {output} is for one file, and there are several types", "Give a folder.")
        output.mkdir(parents=True, exist_ok=True)
    return [make_model(each, output, progress) for each in recipes]


def _make_model(preparer: ModelPreparer, subject: Subject, output: Path | None) -> ModelIdentity:
    recipe, progress, prepared, outcomes = preparer.recipe, preparer.progress, preparer.prepare(), []
    if prepared.programs:
        binaries = preparer.binaries(subject, prepared.programs)
        prepared = preparer.finish(prepared, binaries)
        if original := prepared.original:
            with sandbox(recipe.backend, {}, binaries.launcher, binaries.library_path) as box:
                compared = compare_tokenizer(original, prepared.model.path, binaries, box, preparer.logs, progress)
            outcomes.append(judge_tokenizer(NAME, compared, recipe.model.accept_probes))
    enforce(recipe.model, identity := prepared.model.identity)
    if recipe.model.original and prepared.original:
        models = [identity, *(each.model.identity for each in prepared.extras)]
        outcomes.insert(0, judge_weights(examine_weights(preparer, prepared), recipe.model, models))
        outcomes.append(judge_settings(compare_settings(preparer, prepared), recipe))
    outcomes += filter(None, [judge_named_hash(recipe.model, identity)])
    # The file is written even if a check fails: the user may judge the difference harmless.
    written = output and _copy(prepared.model, output / identity.filename if output.is_dir() else output)
    for extra in prepared.extras:
        if extra.model.identity.lineage:
            copied = _copy(extra.model, written.with_name(extra.model.path.name)) if written else extra.model.path
            progress.notice(f"The {extra.role} is {copied}.")
    for outcome in sorted(outcomes, key=lambda each: not each.failure):
        _require(outcome, f" {written} was written all the same." if written else "", progress)
    if not written:
        return identity
    return identity.model_copy(update={"filename": written.name, "path": str(written.absolute())})


def _copy(model: Model, target: Path) -> Path:
    if len(model.paths) > 1:
        raise UsageError(f"{model.path} is a split model, and --output writes one file", "Copy its shards yourself.")
    if not target.exists():
        need_room(target.absolute().parent, model.identity.bytes, "the copy", "--output")
        with files.replacing(target) as scratch:
            shutil.copyfile(model.path, scratch)
    elif files.sha256(target) != model.identity.sha256:
        raise UsageError(f"{target} exists", "Remove it, or choose another --output.")
    return target


def _require(outcome: Outcome, note: str, progress: Progress) -> None:
    if failure := outcome.failure:
        raise StageError(failure.class_, "model", failure.summary, failure.hint + note)
    if outcome.check.status != "pass":
        summary = f"the check `{outcome.check.name}` is undecided: {outcome.check.detail}"
        raise UndecidedError(summary, f"Do as it says, or check the original's files.{note}")
    progress.notice(outcome.check.detail)
