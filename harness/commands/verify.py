"""The `verify` command: get the model, build, run and judge."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from harness.checks.evidence import ROUTER
from harness.checks.other_run import outcome_of_run
from harness.commands.pipeline import (
    Setup,
    check_config_and_secrets,
    model_steps,
    programs_to_measure,
    recorder_for,
    run_steps,
    server_steps,
    set_up,
)
from harness.errors import UsageError
from harness.features.artifacts.choose import subject_for
from harness.features.originals.steps import outputs_step
from harness.features.upgrade.checks import PRODUCTION
from harness.parsers.command_line import is_router
from harness.processes.context import Context, Step
from harness.recipe.for_commands import BRIEF, with_bench
from harness.recipe.from_record import is_record
from harness.recipe.load import StrPath, load_recipe
from harness.recipe.rules import check_recipe
from harness.recipe.server_inputs import ServerInputs, read_inputs
from harness.records.store import load_record
from harness.schema.build import SERVER
from harness.schema.recipe import Recipe
from harness.schema.record import CellMark, Record
from harness.schema.server import ServerTarget
from harness.schema.settings import ServerSettings
from harness.system.progress import Progress
from harness.verdicts.recorder import Recorder

if TYPE_CHECKING:
    from harness.processes.server import LiveServer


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
    if keep_serving and recipe.compare and recipe.compare.against:
        raise UsageError("a server that is kept would disturb the comparison", "Leave out compare.against.")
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
                keep = (lambda: recorder.judge().verdict == "pass") if keep_serving else None
                _run(recorder, setup, inputs, keep)
                if is_router(recipe):
                    _route(recorder, setup.context.changed(recipe=recipe), inputs, keep, progress)
        _hold_to_production(recorder, recipe, progress)

    return recorder.run(work)


def _hold_to_production(recorder: Recorder, recipe: Recipe, shown: Progress) -> None:
    """The comparison has records of its own, beside this one."""
    if not (recipe.compare and recipe.compare.against) or recorder.judge().failure:
        return
    from harness.commands.compare import CompareSettings, compare
    from harness.commands.side import check_prerequisites

    new = with_bench(recipe, BRIEF)
    old = new.model_copy(update={"source": recipe.compare.against, "artifact": None})
    check_prerequisites(record := compare([old, new], recorder.folder.root.parent, shown, CompareSettings()))
    recorder.folder.write(PRODUCTION, outcome_of_run(record))


def _run(recorder: Recorder, setup: Setup, inputs: ServerInputs, keep: Callable[[], bool] | None) -> None:
    context = setup.context
    run_steps(recorder, context, [*model_steps(context.recipe), outputs_step(setup.prepared.weights)])
    if context.recipe.bench and not recorder.judge().failure:
        from harness.commands.bench import measure_all  # imports httpx

        measure_all(recorder, setup)
    if context.recipe.server:
        run_steps(recorder, context, server_steps(setup.prepared, inputs, keep))


def _route(
    recorder: Recorder, context: Context, inputs: ServerInputs, keep: Callable[[], bool] | None, shown: Progress
) -> None:
    from harness.commands.check_server import Target, check_routed
    from harness.features.server.router import start_router

    recipe = context.recipe
    commit = None if recipe.artifact else recipe.source.commit
    wanted = ServerTarget(
        recipe=None, expect=recipe.expect, backend=recipe.backend, commit=commit, placement="from log", is_own=True
    )

    def check(live: "LiveServer") -> None:
        target = Target(live.endpoint.url, live.running.log, inputs.api_key, recipe, wanted, context=context)
        check_routed(recorder.folder, recorder.progress, target, shown, {})

    run_steps(
        recorder, context, [Step((ROUTER,), partial(start_router, api_key=inputs.api_key, check=check, keep=keep))]
    )
