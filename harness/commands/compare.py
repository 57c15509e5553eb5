"""Two recipes, measured in turns on this host."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from harness.analysis.ratio import NAME, fewest_rounds, judge_ratios, needs_another_look, ratio_of
from harness.analysis.speed import differences, judge_rows, speed_tests
from harness.checks.outcome import failed_with, undecided
from harness.commands.bench import measuring, note_unused
from harness.commands.pipeline import Ready, get_ready, programs_to_measure, prove
from harness.errors import Exit, PrerequisiteError, UsageError
from harness.records.recorder import Attempt
from harness.reports import csv_files, plots
from harness.schema.bench_settings import BenchSettings
from harness.schema.recipe import Recipe
from harness.schema.record import Record
from harness.schema.speed import Comparison, Ratio, Row, SpeedTest
from harness.steps.speed.measure import SpeedRunner
from harness.steps.speed.rows import rows_of
from harness.system import files


@dataclass(frozen=True)
class CompareSettings:
    looks: tuple[int, ...]
    """The rounds after which it is judged. A later look is taken only for a change that is seen but not yet proven."""
    threshold: float

    def check(self, recipe: Recipe) -> None:
        assert recipe.bench
        count = len(speed_tests(recipe.bench))
        if self.looks[0] < (fewest := fewest_rounds(count * len(self.looks))):
            summary = f"{self.looks[0]} rounds can never decide {count} workloads"
            raise UsageError(summary, f"Give --rounds {fewest} or more, or measure fewer workloads.")


@dataclass(frozen=True)
class Side:
    recipe: Recipe
    record: Record
    ready: Ready | None
    """Null unless the record is a pass."""


def compare(
    attempt: Attempt, recipes: Sequence[Recipe], bin_dirs: Sequence[Path | None], rules: CompareSettings
) -> None:
    """A's `bench` section says what is measured on both sides."""
    bench = recipes[0].bench
    assert bench
    if recipes[1].bench not in (None, bench):
        attempt.notice("B is measured with the workloads of A's bench section, not with its own.")
    note_unused(attempt)
    attempt.hide_secrets_of(recipes[1])
    with ExitStack() as held:
        sides = []
        for name, recipe, bin_dir in zip("AB", recipes, bin_dirs, strict=True):
            sides.append(side := verified(attempt, recipe, bench, bin_dir, held))
            if not side.ready:
                _pass_on(attempt, name, side.record)
                return
        compare_sides(attempt, sides[0], sides[1], rules)


def verified(attempt: Attempt, recipe: Recipe, bench: BenchSettings, bin_dir: Path | None, held: ExitStack) -> Side:
    """The speed of a build that is not shown to work means nothing, so each side gets a record of `verify`."""
    made: list[Ready] = []

    def work(inner: Attempt) -> None:
        made.append(get_ready(inner, bin_dir, held, programs_to_measure(bench.model_copy(update={"quants": ()}))))
        prove(inner, inner.recipe, made[0])

    record = attempt.inner(recipe.model_copy(update={"bench": None, "server": None}), "verify").run(work)
    check_prerequisites(record)
    return Side(recipe.model_copy(update={"bench": bench}), record, made[0] if record.verdict == "pass" else None)


def check_prerequisites(record: Record) -> None:
    if record.exit_code == Exit.PREREQUISITE:
        raise PrerequisiteError(record.checks[-1].detail.rstrip("."), f"See the record {record.id}.")


def _pass_on(attempt: Attempt, name: str, record: Record) -> None:
    if failure := record.failure:
        update = {"summary": f"{name} fails: {failure.summary}", "hint": f"{failure.hint} See {record.id}."}
        attempt.add([failed_with(NAME, failure.model_copy(update={**update, "evidence": ()}))])
    else:
        attempt.add([undecided(NAME, f"{name} could not be verified; see {record.id}")])


def compare_sides(attempt: Attempt, a: Side, b: Side, rules: CompareSettings) -> None:
    assert a.ready
    assert b.ready
    assert a.recipe.bench
    comparison = Comparison(a=a.record.id, b=b.record.id, threshold=rules.threshold, looks=len(rules.looks))
    attempt.note(comparison=comparison)
    meters = (
        SpeedRunner.of(attempt, a.recipe, a.ready).labelled(side="A"),
        SpeedRunner.of(attempt, b.recipe, b.ready).labelled(side="B"),
    )
    with measuring(attempt):
        for start, end in pairwise((0, *rules.looks)):
            if not _measure_rounds(meters, a.recipe.bench, range(start, end)):
                attempt.add([judge_rows(rows_of(attempt))])
                return
            ratios = _ratios(rows_of(attempt), speed_tests(a.recipe.bench), rules)
            if not needs_another_look(ratios, rules.threshold):
                break
    rows = rows_of(attempt)
    of_a, of_b = ([row for row in rows if row.varied["side"] == side] for side in "AB")
    differing = differences((_conditions(a, x), _conditions(b, y)) for x, y in zip(of_a, of_b, strict=True))
    attempt.note(comparison=comparison.model_copy(update={"differences": differing, "ratios": tuple(ratios)}))
    attempt.add([judge_rows(rows), judge_ratios(ratios)])
    files.write_text(attempt.folder / "compare.csv", csv_files.of_ratios(ratios))
    plots.of_ratios(ratios, rules.threshold, attempt.folder / "compare.png")


def _measure_rounds(meters: tuple[SpeedRunner, SpeedRunner], bench: BenchSettings, numbers: range) -> bool:
    """Whether every run gave a speed."""
    plan = [(meter, work) for number in numbers for work in speed_tests(bench) for meter in in_turn(meters, number)]
    with meters[0].attempt.step(f"Comparing in rounds {numbers.start + 1} to {numbers.stop}") as advance:
        for done, (meter, work) in enumerate(plan, start=1):
            if meter.row(work, {}, bench.repetitions).verdict != "pass":
                return False
            advance(done, len(plan))
    return True


def _ratios(rows: Sequence[Row], works: Sequence[SpeedTest], rules: CompareSettings) -> list[Ratio]:
    return [
        ratio_of(work, speeds_of(own, "A"), speeds_of(own, "B"), rules.threshold, len(works) * len(rules.looks))
        for work in works
        if (own := [row for row in rows if row.label == work.label])
    ]


def in_turn(meters: tuple[SpeedRunner, SpeedRunner], number: int) -> Iterator[SpeedRunner]:
    """A B, B A, A B: a drift, or the warmth left by the other side, then favours neither."""
    return reversed(meters) if number % 2 else iter(meters)


def speeds_of(rows: Sequence[Row], side: str) -> list[float]:
    return [row.tokens_per_second for row in rows if row.tokens_per_second and row.varied.get("side") == side]


def _conditions(side: Side, row: Row) -> dict[str, str]:
    build = side.record.build
    assert build
    return {
        **row.conditions,
        **{f"compiler.{name}": f"{each.id} {each.version}" for name, each in build.compilers.items()},
        **{f"option.{name}": value for name, value in build.options.items()},
    }
