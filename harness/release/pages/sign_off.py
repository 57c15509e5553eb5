"""What a report says first: whether a release can ship, and what stands in its way."""

from dataclasses import dataclass
from typing import Literal

from harness.release.pages.changes import Regression, regression_of
from harness.release.pages.overview import Overview, RunSummary
from harness.schema.matrix import CellResult

_MOST_NAMES = 5


@dataclass(frozen=True)
class Answer:
    status: Literal["pass", "fail", "inconclusive"]
    word: str
    reason: str


@dataclass(frozen=True)
class Problem:
    name: str
    status: str
    cause: str
    run: RunSummary | None
    """None for a cell without a record."""
    note: str = ""
    regression: Regression | None = None


def answer_of(overview: Overview) -> Answer:
    """Only the gate can say yes: without a matrix, nobody knows which cells are missing."""
    overview = overview.unfiltered or overview
    others = len(_outside(overview))
    beside = f"{others} run{'s' * (others != 1)} outside the matrix did not pass"
    if gate := overview.gate:
        if gaps := [each.id for each in gate.cells if each.blocks]:
            more = f" and {len(gaps) - _MOST_NAMES} more" if len(gaps) > _MOST_NAMES else ""
            return Answer("fail", "No", f"there is no passing record for {', '.join(gaps[:_MOST_NAMES])}{more}")
        if gate.verdict != "pass":
            return Answer("fail", "No", gate.summary)
        if others:
            return Answer("inconclusive", "Look first", f"{gate.summary}, but {beside}")
        if overview.damaged:
            return Answer("inconclusive", "Look first", f"{gate.summary}, but a damaged record may hide a failure")
        return Answer("pass", "Yes", gate.summary)
    if count := others + sum(run.is_trouble for run in overview.latest.values()):
        return Answer("fail", "No", f"the latest run did not pass in {count} case{'s' * (count != 1)}")
    found = "no latest run has failed" if overview.runs else "there are no records"
    if unchecked := dict.fromkeys(name for run in overview.latest.values() for name in run.record.not_checked):
        found += f"; not checked: {', '.join(unchecked)}"
    return Answer("inconclusive", "Not known", f"{found}. Name a matrix to see whether a required cell is missing")


def problems_of(overview: Overview) -> list[Problem]:
    """Return each cell that has not passed, then each other run that has not."""
    overview = overview.unfiltered or overview
    problems = []
    if overview.gate:
        for cell in sorted(overview.gate.cells, key=lambda each: not each.blocks):
            if cell.status != "pass":
                run = overview.by_id.get(cell.record or "")
                regression = regression_of(run, overview) if run and cell.status == "fail" else None
                problems.append(Problem(cell.id, cell.status, cell.reason, run, note_on(cell), regression))
    else:
        for name, run in sorted(overview.latest.items()):
            if run.is_trouble:
                problems.append(Problem(name, run.status, run.summary, run, regression=regression_of(run, overview)))
    return [*problems, *(Problem(run.cell, run.status, run.summary, run, run.kind) for run in _outside(overview))]


def _outside(overview: Overview) -> list[RunSummary]:
    """Return the runs that did not pass and decide no cell. Other recipes count at the gate's commits and artifacts."""
    cells = overview.gate.cells if overview.gate else ()
    versions = {cell.artifact or cell.commit for cell in cells}
    decided = {name for cell in cells for name in (cell.id, cell.record) if name}

    def bears_on_the_release(run: RunSummary) -> bool:
        artifact = run.record.artifact
        return not versions.isdisjoint([run.commit, artifact.sha256 if artifact else None])

    strays = (run for run in overview.states if run.is_trouble and decided.isdisjoint([run.id, run.cell_id]))
    return [*filter(bears_on_the_release, strays), *overview.other_troubles()]


def note_on(cell: CellResult) -> str:
    if cell.waiver:
        return f"waived until {cell.waiver.until}: {cell.waiver.reason}"
    return "; ".join(filter(None, [*cell.notes, cell.caveat, cell.signed_by and f"signed by {cell.signed_by}"]))


def gate_grid(overview: Overview) -> dict[str, dict[str, CellResult]]:
    """Return the gate's cells by recipe, with any model or name, and then by pin."""
    grid: dict[str, dict[str, CellResult]] = {}
    for cell in overview.gate.cells if overview.gate else ():
        recipe, _, rest = cell.id.partition("@")
        pin, plus, more = rest.partition("+")
        grid.setdefault(f"{recipe}{plus}{more}", {})[pin] = cell
    return grid
