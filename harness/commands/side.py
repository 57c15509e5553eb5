"""One side of a comparison, verified in a record of its own. A build that is not shown to work is not compared."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from harness.commands import pipeline
from harness.errors import Exit, PrerequisiteError
from harness.features.artifacts.choose import subject_for
from harness.features.run.prepare_model import PreparedModel
from harness.features.upgrade.options import ask_options, without
from harness.parsers.command_line import as_started
from harness.processes.context import Context
from harness.recipe.server_inputs import read_inputs
from harness.schema.build import SERVER
from harness.schema.model import Workload
from harness.schema.recipe import Part, Probe, Recipe
from harness.schema.record import Record
from harness.schema.settings import ServerSettings
from harness.schema.upgrade import Options
from harness.system.progress import Progress


@dataclass(frozen=True)
class Side:
    recipe: Recipe
    """As the user gave it."""
    record: Record
    context: Context | None = None
    """None unless it works. Its recipe has the `bench` section to measure."""
    prepared: PreparedModel | None = None
    options: Options | None = None
    """None unless its llama-server is compared."""


def verify_side(
    recipe: Recipe, parts: Collection[Part], logs: Path, progress: Progress, held: ExitStack, is_new: bool
) -> Side:
    """A fault that the comparison itself reports does not keep it from the rest."""
    side = _verify(recipe, parts, logs, progress, held)
    if side.context:
        return side
    if side.options and side.options.rejected and "flags" in parts:
        progress.notice(
            f"{'AB'[is_new]} is tried again without {', '.join(side.options.rejected)}, to compare the rest."
        )
        again = _verify(without(recipe, side.options.rejected), parts, logs, progress, held)
        return replace(again, recipe=recipe, options=side.options) if again.context else side
    if (
        not is_new
        and "tokens" in parts
        and ("tokenizer", "fail") in ((each.name, each.status) for each in side.record.checks)
    ):
        progress.notice("A's tokenizer is not the original's. A is tried again, since B may have mended that.")
        model = recipe.model.model_copy(update={"accept_probes": get_args(Probe)})
        again = _verify(recipe.model_copy(update={"model": model}), parts, logs, progress, held)
        return again if again.context else side
    return side


def _verify(recipe: Recipe, parts: Collection[Part], logs: Path, progress: Progress, held: ExitStack) -> Side:
    assert recipe.bench
    server = recipe.server or ServerSettings()
    own = server.model_copy(update={"held_out": None, "client": (), "soak": None})  # the comparison sends the rows
    plain = recipe.model_copy(update={"bench": None, "compare": None, "server": own if own.command else None})
    subject, secrets = subject_for(recipe), pipeline.check_config_and_secrets(recipe, read_inputs(recipe).api_key)
    recorder = pipeline.recorder_for("verify", plain, subject, logs, progress, secrets=secrets)
    wants_server, found = bool(set(parts) - {"speed"}), []
    programs = pipeline.programs_to_measure(
        recipe.bench.model_copy(update={"quants": ()}) if "speed" in parts else None
    )

    def work() -> None:
        if not (setup := pipeline.set_up(recorder, plain, subject, held, [*programs, *[SERVER] * wants_server])):
            return
        context = setup.context.changed(recipe=as_started(recipe.model_copy(update={"server": server})))
        serves = wants_server and context.binaries.has(SERVER) and context.workload is not Workload.ENCODER_DECODER
        found.append((context, setup.prepared, options := ask_options(context) if serves else None))
        pipeline.run_steps(recorder, setup.context, pipeline.model_steps(plain))
        if own.command or (options and not options.rejected and "api" in parts):
            served = (recorder.record.recipe or plain).model_copy(update={"server": own})
            recorder.add(served)
            steps = pipeline.server_steps(setup.prepared, read_inputs(served), None)
            pipeline.run_steps(recorder, setup.context.changed(recipe=as_started(served)), steps)

    check_prerequisites(record := recorder.run(work))
    side = Side(recipe, record, *found[0]) if found else Side(recipe, record)
    # What the server's checks find on one side and not on the other is a part of the comparison.
    against = [each.name for each in record.checks if each.status in ("fail", "contradicted", "inconclusive")]
    is_compared = against and all(name.startswith("server.") for name in against)
    return side if record.verdict == "pass" or is_compared else replace(side, context=None)


def check_prerequisites(record: Record) -> None:
    if record.exit_code == Exit.PREREQUISITE:
        raise PrerequisiteError(record.checks[-1].detail.rstrip("."), f"See the record {record.id}.")
