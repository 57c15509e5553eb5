"""The `bench` command: every speed test at every point of the sweep, and for every quantization."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

import yaml

from harness.commands import pipeline
from harness.commands.pipeline import Setup
from harness.features.artifacts.choose import subject_for
from harness.features.speed.checks import BENCH
from harness.features.speed.checks.reference_speeds import reference_for
from harness.features.speed.measure import SpeedRunner
from harness.features.speed.quantizations import measure_losses, process_name
from harness.reports import csv_files, plots
from harness.schema.recipe import CANARY, Recipe
from harness.schema.record import Record
from harness.schema.settings import BenchSettings
from harness.schema.speed import Loss, Measured, Row
from harness.system import files, locks
from harness.system.progress import Progress
from harness.verdicts.recorder import Recorder

_BUSY_CORES = 0.5


def bench(recipe: Recipe, logs: Path, progress: Progress) -> Record:
    secrets, subject = pipeline.check_config_and_secrets(recipe), subject_for(recipe)
    recorder = pipeline.recorder_for("bench", recipe, subject, logs, progress, secrets=secrets)

    def work() -> None:
        with ExitStack() as held:
            if setup := pipeline.set_up(recorder, recipe, subject, held, pipeline.programs_to_measure(recipe.bench)):
                pipeline.run_steps(recorder, setup.context, pipeline.model_steps(recipe))
                if not recorder.judge().failure:
                    measure_all(recorder, setup)

    return recorder.run(work)


def measure_all(recorder: Recorder, setup: Setup) -> None:
    settings, folder = setup.context.recipe.bench, recorder.folder
    assert settings
    runners = _runners(setup, settings)
    tests, plan = runners[0][0].tests, list(product(runners, settings.points()))
    total = len(plan) * len(tests)
    beside = tuple(process_name(runner.context.model) for runner, _ in runners if settings.quants)
    with measuring(recorder), recorder.progress.step(f"Measuring {total} rows") as advance:
        for (runner, loss), point in plan:
            for row in runner.rows(tests, point, settings.repetitions):
                record_row(recorder, row.model_copy(update={"loss": loss}))
                advance(len(recorder.rows), total)
    folder.write(BENCH, Measured(rows=total, beside=beside))
    if measured := [row for row in recorder.rows if row.tokens_per_second]:
        references = [reference_for(row).model_dump(mode="json") for row in measured]
        files.write_text(folder.path("references.yaml"), yaml.safe_dump(references, sort_keys=False))
        if len(plan) > 1 or settings.server:
            plots.of_rows(recorder.rows, folder.path("bench.png"))


def _runners(setup: Setup, settings: BenchSettings) -> list[tuple[SpeedRunner, Loss | None]]:
    """Return a runner for each quantization, with its loss of quality. The source model comes first."""
    context, source = setup.context, setup.unquantized
    runner = SpeedRunner.of(context)
    if not settings.quants:
        return [(runner, None)]
    kinds = [kind for kind in dict.fromkeys(settings.quants) if kind != source.model.identity.quantization]
    models = [setup.preparer.finish(replace(source, quantize=kind), context.binaries).model for kind in kinds]
    losses = [None, *measure_losses(context, source.model, models)]
    return [
        (runner.labelled(quantization=str(model.identity.quantization)).changed(model=model), loss)
        for model, loss in zip([source.model, *models], losses, strict=True)
    ]


def record_row(recorder: Recorder, row: Row) -> Row:
    recorder.add(row)
    recorder.checkpoint()
    return row


def warn_about_unused(recorder: Recorder, settings: BenchSettings) -> None:
    """Warn that a command takes only the speed tests from a `bench` section."""
    for name in ("sweep", "quants", "references"):
        if getattr(settings, name):
            recorder.progress.notice(f"`{recorder.record.kind}` leaves out bench.{name}.")


@contextmanager
def measuring(recorder: Recorder) -> Iterator[None]:
    """Reserve the host. However the block ends, export the finished rows."""
    recipe, progress = recorder.record.recipe, recorder.progress
    if recipe and recipe.model.path == CANARY:
        progress.notice("The canary has 3 MB, so its speed shows little but overheads. Give --model for a real one's.")
    try:
        with locks.reserve_host(progress):
            yield
    finally:
        if recorder.rows:
            files.write_text(recorder.folder.path("bench.csv"), csv_files.of_rows(recorder.rows))
    loads = sorted(row.usage.other_load or 0 for row in recorder.rows)
    if loads and (load := loads[len(loads) // 2]) >= _BUSY_CORES:
        progress.notice(f"Other processes kept {load} cores busy, so these speeds may be too low.")
