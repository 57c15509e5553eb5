"""The checks of the commands that measure: `bench`, `compare`, `tune` and `bisect`."""

from collections.abc import Iterator, Sequence

from harness.checks.evidence import Evidence, process_of, recipe_of
from harness.checks.outcome import Outcome, failed, failed_with, passed, undecided, worst
from harness.checks.placement.check import expectations_of
from harness.checks.process import judge_auxiliary
from harness.checks.scope import CheckRule, Scope
from harness.features.speed.checks import bisection, reference_speeds
from harness.features.speed.checks.ratio import ratios_of
from harness.features.speed.checks.reference_speeds import judge_references
from harness.features.speed.checks.rows import judged_rows
from harness.schema.speed import Measured, Ratio, Row, SearchEnding, Tuning
from harness.schema.upgrade import is_named

BENCH, COMPARE, TUNE = "bench", "compare", "tune"


def check_bench(evidence: Evidence) -> Iterator[Outcome]:
    if (rows := _all_rows(evidence)) is not None:
        yield worst([outcome := judge_rows(rows), *_check_beside(evidence)]) or outcome


def _check_beside(evidence: Evidence) -> Iterator[Outcome | None]:
    for name in (evidence.read(BENCH, Measured) or Measured(rows=0)).beside:
        process, expect = process_of(evidence, name), expectations_of(recipe_of(evidence))
        yield judge_auxiliary(BENCH, name, process, expect) if process else undecided(BENCH, f"{name} did not run")


def check_references(evidence: Evidence) -> Iterator[Outcome]:
    if (rows := _all_rows(evidence)) and (bench := recipe_of(evidence).bench):
        yield from judge_references(bench.references, rows)


def check_comparison(evidence: Evidence) -> Iterator[Outcome]:
    if ratios := measured_ratios(evidence):
        outcome = judge_ratios(ratios)
        reasons = [each.reason for each in evidence.record.accepted if is_named("speed", each.change)]
        yield (
            passed(COMPARE, f"{outcome.check.detail}; accepted: {reasons[0]}")
            if reasons and worst([outcome])
            else outcome
        )


def check_tuning(evidence: Evidence) -> Iterator[Outcome]:
    if (search := evidence.read(TUNE, SearchEnding)) is None:
        return
    if search.ending == "no time":
        yield undecided(TUNE, "the budget ended during the first trial: raise --budget")
    elif evidence.record.tuning:
        yield judge_tuning(judged_rows(evidence), evidence.record.tuning, search.ending == "winner")


def measured_ratios(evidence: Evidence) -> tuple[Ratio, ...]:
    """Return the ratios of a comparison in which every row gave a speed."""
    rows, comparison = _all_rows(evidence), evidence.record.comparison
    if not (rows and comparison and all(row.verdict == "pass" for row in rows)):
        return ()
    return ratios_of(rows, comparison.threshold, comparison.looks)


def _all_rows(evidence: Evidence) -> tuple[Row, ...] | None:
    """Return the rows once the last one is measured."""
    if (measured := evidence.read(BENCH, Measured)) is None:
        return None
    rows = judged_rows(evidence)
    return rows if len(rows) == measured.rows else None


def judge_rows(rows: Sequence[Row]) -> Outcome:
    for row in rows:
        if row.failure:
            return failed_with(BENCH, row.failure.model_copy(update={"summary": f"{row.title}: {row.detail}"}))
    for row in rows:
        if row.verdict != "pass":
            return undecided(BENCH, f"{row.title}: {row.detail}")
    return (
        passed(BENCH, f"{len(rows)} rows, each with its placement")
        if rows
        else undecided(BENCH, "nothing was measured")
    )


def judge_ratios(ratios: Sequence[Ratio]) -> Outcome:
    for each in ratios:
        if each.change == "slower":
            hint = "The conditions that differ are listed. `llama-harness bisect --on speed` finds a commit."
            return failed(COMPARE, "performance", f"B is slower at {each.describe()}", hint)
    for each in ratios:
        if each.change == "inconclusive":
            return undecided(COMPARE, f"{each.describe()}; use more --rounds, or a quieter host")
    return passed(COMPARE, "; ".join(f"{each.label}: {each.change}" for each in ratios))


def failed_again(rows: Sequence[Row], side: str) -> Row | None:
    return next((row for row in rows if row.varied.get("side") == side and row.verdict != "pass"), None)


def judge_tuning(rows: Sequence[Row], found: Tuning, has_winner: bool) -> Outcome:
    if row := failed_again(rows, "tuned"):
        return undecided(TUNE, f"the winner failed when it was measured again, so the defaults are kept: {row.detail}")
    if row := failed_again(rows, "defaults"):
        return undecided(TUNE, f"the defaults failed when they were measured again: {row.detail}")
    if rows[0].verdict != "pass" or (found.gain and found.gain.interval):
        return passed(TUNE, f"{len(rows)} trials in {found.seconds:.0f} s")
    if len(rows) > 1 and not has_winner:
        return undecided(TUNE, "no other settings that were tried both ran and fit, so the defaults are kept")
    return undecided(TUNE, "the budget left no time to measure the winner again: raise --budget")


def _compares_speeds(scope: Scope) -> bool:
    comparison = scope.record.comparison
    return scope.kind == COMPARE and (comparison is None or "speed" in comparison.parts)


ROWS = (
    # `tune` may try settings that fail. It has this check only if no settings gave a speed.
    CheckRule(
        BENCH,
        "bench",
        check_bench,
        lambda scope: scope.kind in (BENCH, TUNE) or _compares_speeds(scope) or (scope.verifies and scope.recipe.bench),
        optional=lambda scope: scope.kind == TUNE,
    ),
    CheckRule(
        reference_speeds.NAME,
        "bench",
        check_references,
        lambda scope: scope.kind in ("verify", BENCH) and scope.recipe.bench and scope.recipe.bench.references,
    ),
    CheckRule(COMPARE, "bench", check_comparison, _compares_speeds),
    CheckRule(TUNE, "bench", check_tuning, lambda scope: scope.kind == TUNE),
    CheckRule(bisection.NAME, "run", bisection.check_bisection, lambda scope: scope.kind == "bisect"),
)
