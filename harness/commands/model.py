"""The `model` command: a GGUF from what the user has, and its identity."""

import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from harness.checks.outcome import Outcome
from harness.checks.tokenizer import NAME, judge_tokenizer
from harness.errors import Exit, HarnessError, StageError, UsageError, as_harness_error
from harness.models.derived import need_room
from harness.models.gguf_file import enforce
from harness.programs.clean_environment import sandbox
from harness.schema.model import ModelIdentity
from harness.schema.recipe import Recipe
from harness.steps.prepare_model import ModelPreparer
from harness.steps.tokenizer import compare_tokenizer
from harness.subjects.base import Subject
from harness.subjects.choose import subject_for
from harness.system import files
from harness.system.progress import Progress


class UndecidedError(HarnessError):
    """A check could not tell. A command that writes no record has no other way to say so."""

    exit_code = Exit.INCONCLUSIVE


def make_model(recipe: Recipe, bin_dir: Path | None, output: Path | None, progress: Progress) -> ModelIdentity:
    """Return the identity of the GGUF. No record is written, and the logs are kept only after a failure."""
    if output and output.exists():
        raise UsageError(f"{output} exists", "Remove it, or choose another --output.")
    if output and not output.parent.is_dir():
        raise UsageError(f"the folder {output.parent} does not exist", "Make it, or choose another --output.")
    subject = subject_for(bin_dir)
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


def _make_model(preparer: ModelPreparer, subject: Subject, output: Path | None) -> ModelIdentity:
    recipe, prepared = preparer.recipe, preparer.prepare()
    if prepared.programs:
        binaries = preparer.binaries(subject, prepared.programs)
        prepared = preparer.finish(prepared, binaries)
        if original := prepared.original:
            with sandbox(recipe.backend, {}) as box:
                compared = compare_tokenizer(
                    original, prepared.model.path, binaries, box, preparer.logs, preparer.progress
                )
            _require(judge_tokenizer(NAME, compared), preparer.progress)
    model = prepared.model
    enforce(recipe.model, model.identity)
    if output is None:
        return model.identity
    if len(model.paths) > 1:
        raise UsageError(f"{model.path} is a split model, and --output writes one file", "Copy its shards yourself.")
    need_room(output.absolute().parent, model.identity.bytes, "the copy", "--output")
    with files.replacing(output) as scratch:
        shutil.copyfile(model.path, scratch)
    return model.identity.model_copy(update={"filename": output.name, "path": str(output.absolute())})


def _require(outcome: Outcome, progress: Progress) -> None:
    if failure := outcome.failure:
        raise StageError(failure.class_, "model", failure.summary, failure.hint)
    if outcome.check.status != "pass":
        raise UndecidedError(f"the tokenizer is unchecked: {outcome.check.detail}", "Check the tokenizer's files.")
    progress.notice(outcome.check.detail)
