"""Many records, boiled down to what every kind of report shows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from harness.records.find import Gathered, latest_by
from harness.schema.gate import Damaged
from harness.schema.offload import Offload
from harness.schema.record import Record
from harness.schema.results import Citation

Status = Literal["fail", "inconclusive", "built", "pass"]
WORST_FIRST: tuple[Status, ...] = ("fail", "inconclusive", "built", "pass")
UNKNOWN = "unknown"
_NOT_OF_A_SERIES = ("commit", "build", "model_bytes", "driver")


@dataclass(frozen=True)
class Speed:
    title: str
    conditions: tuple[tuple[str, str], ...]
    tokens_per_second: float


@dataclass(frozen=True)
class RunSummary:
    id: str
    started: datetime
    kind: str
    status: Status
    commit: str
    backend: str
    column: str
    """The backend, with whatever makes a pass mean less than that name says."""
    cell: str
    model: str
    hardware: str
    summary: str
    hint: str
    offload: Offload
    evidence: tuple[Citation, ...]
    speeds: tuple[Speed, ...]

    @property
    def verdict(self) -> str:
        return "pass" if self.status == "built" else self.status


@dataclass(frozen=True)
class Overview:
    runs: Sequence[RunSummary]
    """The newest first."""
    damaged: Sequence[Damaged]

    def columns(self) -> list[str]:
        return sorted({run.column for run in self._graded()})

    def grid(self) -> dict[str, dict[str, RunSummary]]:
        """By commit and column, the worst among the newest runs of its cells."""
        newest = latest_by(self._graded(), lambda run: (run.commit, run.column, run.cell))
        grid: dict[str, dict[str, RunSummary]] = defaultdict(dict)
        for (commit, column, _), run in newest.items():
            grid[commit][column] = min(grid[commit].get(column, run), run, key=lambda r: WORST_FIRST.index(r.status))
        return grid

    def histories(self) -> dict[str, list[RunSummary]]:
        """By cell, the oldest first."""
        found = defaultdict(list)
        for run in reversed(self._graded()):
            found[run.cell].append(run)
        return dict(sorted(found.items()))

    def speeds(self) -> list[list[tuple[RunSummary, Speed]]]:
        """Figures are in one series only if no condition but the build differs."""
        series = defaultdict(list)
        for run in reversed(self.runs):
            for speed in run.speeds:
                series[speed.conditions].append((run, speed))
        return sorted(series.values(), key=lambda points: -len(points))

    def _graded(self) -> list[RunSummary]:
        return [run for run in self.runs if run.kind in ("verify", "bench", "build")]


def overview_of(found: Gathered) -> Overview:
    runs = [run_of(each.record) for each in found.records if each.is_sealed]
    return Overview(runs, [*found.damaged, *found.edited])


def run_of(record: Record) -> RunSummary:
    recipe, failure, offload = record.recipe, record.failure, record.offload
    backend = recipe.backend if recipe else offload.backend or UNKNOWN
    column = f"{backend} ({notes})" if (notes := ", ".join(_caveats(record))) else backend
    pinned = recipe.source.commit if recipe and not record.build and record.kind != "check-server" else UNKNOWN
    model = record.model.filename if record.model else ""
    named = (recipe.model.hf or (recipe.model.path or "").rpartition("/")[2]) if recipe else model
    name = " ".join(filter(None, [recipe.name if recipe else record.kind, record.cell.name if record.cell else None]))
    doubts = "; ".join(check.detail for check in record.checks if check.status == "inconclusive")
    fine = "nothing was run" if record.kind == "build" else f"placement {offload.placement}" if record.run else ""
    unsure = doubts or "it was killed, or is still running"
    return RunSummary(
        id=record.id,
        started=record.started,
        kind=record.kind,
        status="built" if record.verdict == "pass" and record.kind == "build" else record.verdict,
        commit=record.source.commit if record.source else pinned,
        backend=backend,
        column=column,
        cell=", ".join([name, named, *(note for note in _caveats(record) if note not in name)]),
        model=model,
        hardware=", ".join(each.description or each.name for each in offload.devices) or record.host.cpu,
        summary=f"{failure.class_}: {failure.summary}" if failure else fine if record.verdict == "pass" else unsure,
        hint=failure.hint if failure else "",
        offload=offload,
        evidence=(failure.evidence if failure and failure.evidence else offload.evidence)[:8],
        speeds=tuple(_speeds(record)),
    )


def _caveats(record: Record) -> Iterator[str]:
    if (recipe := record.recipe) and recipe.backend != "cpu":
        if recipe.expect.software_device:
            yield "software"
        if recipe.expected_offload != "full":
            yield f"offload {recipe.expected_offload}"


def _speeds(record: Record) -> Iterator[Speed]:
    for row in record.bench.rows if record.bench and record.kind in ("verify", "bench") else ():
        if row.tokens_per_second:
            conditions = tuple(each for each in row.conditions.items() if each[0] not in _NOT_OF_A_SERIES)
            title = f"{row.title}: {row.conditions.get('model')} on {row.conditions.get('hardware')}"
            yield Speed(title, conditions, row.tokens_per_second)
