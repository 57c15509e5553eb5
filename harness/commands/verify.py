"""The `verify` command: get the model, build, run and judge."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness.checks import outputs
from harness.checks.table import CHECKS
from harness.commands.pipeline import (
    Setup,
    check_config_and_secrets,
    model_steps,
    programs_to_measure,
    recorder_for,
    run_steps,
    set_up,
)
from harness.models.safetensors_folder import Weights
from harness.recipe.from_record import is_record
from harness.recipe.load import StrPath, load_recipe
from harness.recipe.rules import check_recipe
from harness.recipe.server_inputs import ServerInputs, read_inputs
from harness.records.recorder import Recorder
from harness.records.store import load_record
from harness.schema.build import SERVER
from harness.schema.recipe import Recipe
from harness.schema.record import CellMark, Record
from harness.schema.server_settings import ServerSettings
from harness.steps.base import Context, Parts, Step
from harness.subjects.choose import subject_for
from harness.system.progress import Progress

_SERVER_CHECKS = tuple(rule.name for rule in CHECKS if rule.stage == "server")


def verify(
    given: Recipe | StrPath,
    logs: Path,
    progress: Progress,
    *,
    load: Callable[[StrPath], Recipe] = load_recipe,
    keep_serving: bool = False,
    cell: CellMark | None = None,
    self_test: str | None = None,
) -> Record:
    """Verify a recipe, or the one that `load` finds. Bad input raises `UsageError`, and leaves no record."""
    if isinstance(given, Recipe):
        check_recipe(recipe := given)
        earlier = None
    else:
        recipe, earlier = load(given), load_record(given) if is_record(Path(given)) else None
    if keep_serving and recipe.server is None:
        recipe = recipe.model_copy(update={"server": ServerSettings()})
    inputs, subject = read_inputs(recipe), subject_for(recipe)
    secrets = check_config_and_secrets(recipe, inputs.api_key)
    marks = {"cell": cell, "self_test": self_test, "repeats": earlier}
    recorder = recorder_for("verify", recipe, subject, logs, progress, secrets=secrets, **marks)

    def work() -> None:
        programs = [*programs_to_measure(recipe.bench), *([SERVER] if recipe.server else ())]
        with ExitStack() as held:
            if setup := set_up(recorder, recipe, subject, held, programs):
                _run(recorder, setup, inputs, keep_serving)

    return recorder.run(work)


def _run(recorder: Recorder, setup: Setup, inputs: ServerInputs, keep_serving: bool) -> None:
    context = setup.context
    if (
        recorder.record.artifact
        and context.binaries.has(SERVER)
        and not (context.recipe.server or context.program == SERVER)
    ):
        context.flags_of(SERVER)  # the pass is for the whole artefact, so a server that cannot start must fail it
        context.progress.notice(f"{SERVER} starts, but was given no model. Add `--set server={{}}` to verify it too.")
    of_outputs = Step((outputs.NAME,), partial(_compare_outputs, weights=setup.prepared.weights))
    run_steps(recorder, context, [*model_steps(context.recipe), of_outputs])
    if context.recipe.bench and not recorder.judge().failure:
        from harness.commands.bench import measure_all  # imports httpx

        measure_all(recorder, setup)
    if context.recipe.server:
        from harness.steps.server.own import serve

        keep = (lambda: recorder.judge().verdict == "pass") if keep_serving else None
        step = Step(_SERVER_CHECKS, partial(serve, prepared=setup.prepared, inputs=inputs, keep=keep))
        run_steps(recorder, context, [step])


def _compare_outputs(context: Context, weights: Weights | None) -> Parts:
    from harness.steps.outputs import compare_outputs  # imports numpy

    assert weights
    context.folder.write(outputs.NAME, compare_outputs(context, weights))
    yield None
