"""The `compare` command: two recipes, measured in turns on this host."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from harness.checks.outcome import Outcome, failed_with, undecided
from harness.commands import pipeline
from harness.commands.bench import measuring, record_row, warn_about_unused
from harness.errors import Exit, PrerequisiteError, UsageError
from harness.features.artifacts.base import Subject
from harness.features.artifacts.choose import subject_for
from harness.features.speed.checks import BENCH, COMPARE, measured_ratios
from harness.features.speed.checks.ratio import fewest_rounds, needs_another_look, ratios_of
from harness.features.speed.checks.tests import differences, speed_tests
from harness.features.speed.measure import SpeedRunner
from harness.processes.context import Context
from harness.reports import csv_files, plots
from harness.reports.text import duration
from harness.schema.recipe import Recipe
from harness.schema.record import Record
from harness.schema.settings import BenchSettings
from harness.schema.speed import Comparison, Measured, Row
from harness.system import files
from harness.system.progress import Progress
from harness.verdicts.recorder import Recorder

_CERTAIN_LOOKS, _MOST_SECONDS = 2, 1200


@dataclass(frozen=True)
class CompareSettings:
    looks: tuple[int, ...]
    """The rounds after which it is judged. A later look is taken only while the result is inconclusive."""
    threshold: float

    def check(self, recipe: Recipe) -> None:
        assert recipe.bench
        count = len(speed_tests(recipe.bench))
        if self.looks[-1] < (fewest := fewest_rounds(count * len(self.looks))):
            summary = f"{self.looks[-1]} rounds can never decide {count} speed tests"
            raise UsageError(summary, f"Give --rounds {fewest} or more, or measure fewer speed tests.")


@dataclass(frozen=True)
class Side:
    record: Record
    context: Context | None
    """None unless the record is a pass. Its recipe has the `bench` section to measure."""


def compare(recipes: Sequence[Recipe], logs: Path, progress: Progress, settings: CompareSettings) -> Record:
    """Compare B with A. A's `bench` section says what is measured on both sides."""
    a, b = recipes
    bench = a.bench
    assert bench
    settings.check(a)
    secrets = pipeline.check_config_and_secrets(a) | pipeline.check_config_and_secrets(b)
    subjects = [subject_for(each) for each in recipes]
    recorder = pipeline.recorder_for("compare", a, subjects[0], logs, progress, secrets=secrets)
    if b.bench not in (None, bench):
        recorder.progress.notice("B is measured with the speed tests of A's bench section, not with its own.")
    warn_about_unused(recorder, bench)

    def work() -> None:
        with ExitStack() as held:
            sides = []
            for name, recipe, subject in zip("AB", recipes, subjects, strict=True):
                sides.append(side := verify_side(recipe, bench, subject, logs, progress, held))
                if not side.context:
                    return recorder.stop(_why_unverified(name, side.record))
            return compare_sides(recorder, sides[0], sides[1], settings)

    return recorder.run(work)


def verify_side(
    recipe: Recipe, bench: BenchSettings, subject: Subject, logs: Path, progress: Progress, held: ExitStack
) -> Side:
    """Verify one side, in a record of its own. The speed of a build that is not shown to work means nothing."""
    plain = recipe.model_copy(update={"bench": None, "server": None})
    secrets = pipeline.check_config_and_secrets(recipe)
    recorder = pipeline.recorder_for("verify", plain, subject, logs, progress, secrets=secrets)
    programs, contexts = pipeline.programs_to_measure(bench.model_copy(update={"quants": ()})), []

    def work() -> None:
        if setup := pipeline.set_up(recorder, plain, subject, held, programs):
            contexts.append(setup.context.changed(recipe=recipe.model_copy(update={"bench": bench})))
            pipeline.run_steps(recorder, setup.context, pipeline.model_steps(plain))

    record = recorder.run(work)
    check_prerequisites(record)
    return Side(record, contexts[0] if record.verdict == "pass" else None)


def check_prerequisites(record: Record) -> None:
    if record.exit_code == Exit.PREREQUISITE:
        raise PrerequisiteError(record.checks[-1].detail.rstrip("."), f"See the record {record.id}.")


def _why_unverified(name: str, record: Record) -> Outcome:
    if failure := record.failure:
        update = {"summary": f"{name} fails: {failure.summary}", "hint": f"{failure.hint} See {record.id}."}
        return failed_with(COMPARE, failure.model_copy(update={**update, "evidence": ()}))
    return undecided(COMPARE, f"{name} could not be verified; see {record.id}")


def compare_sides(recorder: Recorder, a: Side, b: Side, settings: CompareSettings) -> None:
    folder, threshold = recorder.folder, settings.threshold
    comparison = Comparison(a=a.record.id, b=b.record.id, threshold=threshold, looks=len(settings.looks))
    recorder.add(comparison)
    runners = _runner(recorder, a, "A"), _runner(recorder, b, "B")
    with measuring(recorder):
        started = time.monotonic()
        for look, (start, end) in enumerate(pairwise((0, *settings.looks))):
            if look >= _CERTAIN_LOOKS and (time.monotonic() - started) * end / start > _MOST_SECONDS:
                limit = duration(_MOST_SECONDS)
                recorder.progress.notice(f"{end} rounds would take over {limit}. --rounds asks for them.")
                break
            if not _measure_rounds(recorder, runners, range(start, end)):
                break
            if not needs_another_look(ratios_of(recorder.rows, threshold, comparison.looks)):
                break
    folder.write(BENCH, Measured(rows=len(recorder.rows)))
    if ratios := measured_ratios(folder):
        of_a, of_b = ([row for row in recorder.rows if row.varied["side"] == side] for side in "AB")
        differing = differences((_conditions(a, x), _conditions(b, y)) for x, y in zip(of_a, of_b, strict=True))
        recorder.add(comparison.model_copy(update={"differences": differing}))
        files.write_text(folder.path("compare.csv"), csv_files.of_ratios(ratios))
        plots.of_ratios(ratios, threshold, folder.path("compare.png"))


def _runner(recorder: Recorder, side: Side, name: str) -> SpeedRunner:
    assert side.context
    runner = SpeedRunner.of(side.context.changed(folder=recorder.folder, progress=recorder.progress))
    return runner.vouched_by(side.context.folder).labelled(side=name)


def _measure_rounds(recorder: Recorder, runners: tuple[SpeedRunner, SpeedRunner], numbers: range) -> bool:
    """Measure these rounds, and return whether every process gave a speed."""
    bench = runners[0].context.recipe.bench
    assert bench
    plan = [(runner, test) for number in numbers for test in speed_tests(bench) for runner in in_turn(runners, number)]
    with recorder.progress.step(f"Comparing in rounds {numbers.start + 1} to {numbers.stop}") as advance:
        for done, (runner, test) in enumerate(plan, start=1):
            (row,) = (record_row(recorder, each) for each in runner.rows([test], {}, bench.repetitions))
            if row.verdict != "pass":
                return False
            advance(done, len(plan))
    return True


def in_turn(runners: tuple[SpeedRunner, SpeedRunner], number: int) -> Iterator[SpeedRunner]:
    """Alternate the order (A B, B A, A B), so that drift and warm caches favour neither side."""
    return reversed(runners) if number % 2 else iter(runners)


def _conditions(side: Side, row: Row) -> dict[str, str]:
    build = side.record.build
    assert build
    return {
        **row.conditions,
        **{f"compiler.{name}": each.label for name, each in build.compilers.items() if each.label},
        **{f"option.{name}": value for name, value in build.options.items()},
    }
