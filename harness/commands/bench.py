"""Every workload at every point of the sweep, and for every quantization."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

import yaml

from harness.analysis.speed import judge_rows, speed_tests
from harness.checks.reference_speeds import judge_references, reference_for
from harness.commands.pipeline import Ready
from harness.records.recorder import Attempt
from harness.reports import csv_files, plots
from harness.schema.recipe import CANARY
from harness.schema.speed import Bench, Loss
from harness.steps.speed.measure import SpeedRunner
from harness.steps.speed.quantizations import quantizations
from harness.steps.speed.rows import rows_of
from harness.system import files, locks

_BUSY_CORES = 0.5


def bench(attempt: Attempt, ready: Ready) -> None:
    settings = attempt.recipe.bench
    assert settings
    meter, works = SpeedRunner.of(attempt, attempt.recipe, ready), speed_tests(settings)
    losses = quantizations(attempt, ready) if settings.quants else []
    meters = [replace(meter.labelled(quantization=str(m.identity.quantization)), model=m) for m, _ in losses] or [meter]
    plan = list(product(meters, settings.points()))
    with measuring(attempt), attempt.step(f"Measuring {len(plan) * len(works)} rows") as advance:
        for each, point in plan:
            for _ in each.rows(works, point, settings.repetitions):
                _add_losses(attempt, {model.identity.sha256: loss for model, loss in losses})
                advance(len(rows_of(attempt)), len(plan) * len(works))
    rows = rows_of(attempt)
    attempt.add([judge_rows(rows), *judge_references(settings.references, rows)])
    if measured := [row for row in rows if row.tokens_per_second]:
        references = [reference_for(row).model_dump(mode="json") for row in measured]
        files.write_text(attempt.folder / "references.yaml", yaml.safe_dump(references, sort_keys=False))
        if len(plan) > 1 or settings.server:
            plots.of_rows(rows, attempt.folder / "bench.png")


def note_unused(attempt: Attempt) -> None:
    """For the commands that take only the workloads from a `bench` section."""
    for name in ("sweep", "quants", "references"):
        if getattr(attempt.recipe.bench, name):
            attempt.notice(f"`{attempt.record.kind}` leaves out bench.{name}.")


@contextmanager
def measuring(attempt: Attempt) -> Iterator[None]:
    """Have the host to ourselves. However it ends, the finished rows are exported."""
    if attempt.recipe.model.path == CANARY:
        attempt.notice("The canary has 3 MB, so its speed shows little but overheads. Give --model for a real one's.")
    try:
        with locks.reserve_host(attempt):
            yield
    finally:
        if rows := rows_of(attempt):
            files.write_text(attempt.folder / "bench.csv", csv_files.of_rows(rows))
    loads = sorted(row.usage.other_load or 0 for row in rows)
    if loads and (load := loads[len(loads) // 2]) >= _BUSY_CORES:
        attempt.notice(f"Other processes kept {load} cores busy, so these speeds may be too low.")


def _add_losses(attempt: Attempt, losses: dict[str, Loss | None]) -> None:
    *earlier, last = rows_of(attempt)
    last = last.model_copy(update={"loss": losses.get(last.conditions["model_sha256"])})
    attempt.note(bench=Bench(rows=(*earlier, last)))
