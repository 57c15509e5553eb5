"""Whether every required cell has a passing record."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import PurePath

from harness.recipe.cells import Cell, is_named
from harness.records.cell_match import HashOf, is_about, objections
from harness.records.find import Gathered
from harness.records.store import RECORD, Stored, folder_name
from harness.schema.audit import Audit
from harness.schema.gate import CellResult, Damaged, Gate, Status
from harness.schema.matrix import Waiver
from harness.schema.record import Record

_CLOCK_SKEW = timedelta(hours=1)


@dataclass(frozen=True)
class Policy:
    now: datetime
    max_age: timedelta
    waivers: Sequence[Waiver]
    audit: Callable[[Stored], Audit]
    hash_of: HashOf


def result_of(cell: Cell, status: Status, reason: str = "", record: str | None = None) -> CellResult:
    commit = cell.recipe.source.commit
    return CellResult(
        id=cell.id, commit=commit, required=cell.traits.required, status=status, reason=reason, record=record
    )


def gate(cells: Sequence[Cell], found: Gathered, policy: Policy) -> Gate:
    results = tuple(_waived(_decide(cell, found, policy), cell, policy) for cell in cells)
    gaps = [each.id for each in results if each.blocks]
    waived, required = sum(bool(each.waiver) for each in results), sum(each.required for each in results)
    is_pass = not gaps and any(each.status == "pass" for each in results)
    if is_pass:
        summary = f"{required - waived} required cells have passed{f', and {waived} are waived' if waived else ''}"
    elif not found.records:
        summary = "there are no records"
    else:
        summary = f"no passing record for {', '.join(gaps) or 'any cell'}"
    return Gate(
        verdict="pass" if is_pass else "fail", summary=summary, cells=results, damaged=(*found.damaged, *found.edited)
    )


def _decide(cell: Cell, found: Gathered, policy: Policy) -> CellResult:
    """The newest attempt decides. If that is unclear or altered, an older pass does not stand in for it."""
    about = [each for each in found.records if is_about(each.record, cell)]
    reasons = [_why_not(each, cell, policy) for each in about]
    # What an edited record says of itself cannot excuse it.
    counting = [each for each, reason in zip(about, reasons, strict=True) if not (reason and each.is_sealed)]
    if not counting:
        why = f"the newest record does not count: {reasons[0]}" if about else "no record of this commit and recipe"
        return result_of(cell, "missing", why, about[0].record.id if about else None)
    record = counting[0].record
    status, reason = _status_of(counting[0], found, policy)
    flaky = {"pass", "fail"} <= {each.record.verdict for each in counting if each.is_sealed}
    return result_of(cell, status, reason, record.id).model_copy(update={"flaky": flaky})


def _why_not(stored: Stored, cell: Cell, policy: Policy) -> str | None:
    age = policy.now - stored.record.started
    too_old = f"it is {age / timedelta(days=1):.1f} days old" if age > policy.max_age else None
    return next(objections(stored.record, cell, policy.hash_of), too_old)


def _status_of(stored: Stored, found: Gathered, policy: Policy) -> tuple[Status, str]:
    record, audited = stored.record, policy.audit(stored)
    if audited.result != "sound" and not (audited.result == "untrusted" and record.failure):
        what = "is unfinished" if audited.result == "unfinished" else f"fails its audit as {audited.result}"
        return "inconclusive", f"the newest record {what}: {audited.problems[0]}"
    if record.failure:
        return "fail", f"{record.failure.class_}: {record.failure.summary}"
    if record.verdict != "pass":
        return "inconclusive", "; ".join(check.detail for check in record.checks if check.status == "inconclusive")
    if record.started > policy.now + _CLOCK_SKEW:
        return "inconclusive", "the newest record is dated in the future, and so hides any later failure"
    for each in (*found.damaged, *found.edited):
        if _may_be_later(each, record):
            return "inconclusive", f"a later attempt may be hidden in {each.path}: {each.problem}"
    return "pass", ", ".join(each.description or each.name for each in record.offload.devices) or record.host.cpu


def _may_be_later(damaged: Damaged, record: Record) -> bool:
    """Only its folder's name is left to tell when and what it was."""
    assert record.recipe
    own = folder_name(record.recipe.name, record.started)
    path = PurePath(damaged.path)
    named = re.fullmatch(r"(\d{8}T\d{6}Z-(.*))-[0-9a-f]{6}", (path.parent if path.name == RECORD else path).name)
    return named[1] >= own and named[2] == own.partition("-")[2] if named else damaged.may_hide_a_run


def _waived(result: CellResult, cell: Cell, policy: Policy) -> CellResult:
    waivers = sorted((each for each in policy.waivers if is_named(cell, each.cell)), key=lambda each: each.until)
    if not (waivers and result.blocks):
        return result
    if (last := waivers[-1]).until >= policy.now.date():
        return result.model_copy(update={"waiver": last})
    return result.model_copy(update={"reason": f"{result.reason}; its waiver ended on {last.until}"})
