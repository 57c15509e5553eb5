"""A check that stands for a whole run with a record of its own."""

from harness.checks.outcome import Outcome, failed_with, passed, undecided
from harness.schema.deployment import OtherRun
from harness.schema.record import Record


def outcome_of_run(record: Record) -> OtherRun:
    doubts = "; ".join(each.detail for each in record.checks if each.status == "inconclusive")
    kept = {name: getattr(record, name) for name in ("seal", "verdict", "failure", "not_checked")}
    return OtherRun(record=record.id, doubt=doubts or None, **kept)


def judge_other_run(name: str, run: OtherRun, detail: str) -> Outcome:
    if failure := run.failure:
        return failed_with(
            name, failure.model_copy(update={"hint": f"{failure.hint} See {run.record}.", "evidence": ()})
        )
    return passed(name, detail) if run.verdict == "pass" else undecided(name, f"{run.doubt}; see {run.record}")
