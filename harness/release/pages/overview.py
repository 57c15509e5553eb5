"""Summarize many records into what every report format shows."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal, NamedTuple

from harness.records.history import Doubts, Entry, deciding, entries_of, version_of
from harness.records.store import Gathered, Stored
from harness.release.cell_match import infer_cells
from harness.release.decide import describe_trouble, hardware_of
from harness.schema.matrix import Damaged, Gate
from harness.schema.record import Record
from harness.schema.results import Citation, Offload

Status = Literal["fail", "inconclusive", "built", "pass"]
WORST_FIRST: tuple[Status, ...] = ("fail", "inconclusive", "built", "pass")
UNKNOWN = "unknown"
MODEL_COLUMN = "model files"
_NOT_OF_A_SERIES = ("commit", "build", "model_bytes", "driver")
_OF_THE_HOST = ("hardware", "cpu")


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
    stored: Stored = field(repr=False, compare=False)
    is_graded: bool = False
    """Whether the run belongs to a cell's history."""
    cell_id: str | None = None
    """Its cell's id in a matrix."""

    @property
    def record(self) -> Record:
        return self.stored.record

    @property
    def history(self) -> str:
        """The name of the cell's history. Two cells of a matrix may have one recipe and model."""
        return self.cell_id or self.cell

    @property
    def is_trouble(self) -> bool:
        return self.status in ("fail", "inconclusive")


@dataclass(frozen=True)
class Overview:
    runs: Sequence[RunSummary]
    """The newest first."""
    damaged: Sequence[Damaged]
    states: Sequence[RunSummary]
    """For each cell at each commit, the run that decides it by the gate's rules. The newest first."""
    gate: Gate | None = None
    unfiltered: "Overview | None" = None
    """Set where a filter applies, since no filter may change the answer."""

    def columns(self) -> list[str]:
        return sorted({run.column for run in self.states}, key=lambda name: (name == MODEL_COLUMN, name))

    @cached_property
    def latest(self) -> dict[str, RunSummary]:
        """The newest state of each history."""
        return {run.history: run for run in reversed(self.states)}

    def other_troubles(self) -> list[RunSummary]:
        """Return the newest run of each server, watched program or other work outside the cells, unless it passed."""
        newest = {self._repeated_by(run): run for run in reversed(self.runs) if not run.is_graded}
        return [run for run in newest.values() if run.is_trouble]

    def _repeated_by(self, run: RunSummary) -> Hashable:
        """Return what a later run must share to take this one's place. A server may be upgraded in between."""
        if target := _target(run.record):
            return run.cell, target, run.record.host.cpu, tuple(gpu.name for gpu in run.record.host.gpus)
        if comparison := run.record.comparison:
            other = self.by_id.get(comparison.b)
            return run.commit, run.cell, (other.commit, other.cell) if other else comparison.b
        return run.commit, run.cell

    @cached_property
    def by_id(self) -> dict[str, RunSummary]:
        return {run.id: run for run in self.runs}

    def grid(self) -> dict[str, dict[str, RunSummary]]:
        """Return the worst state among the cells of each commit and column."""
        grid: dict[str, dict[str, RunSummary]] = defaultdict(dict)
        for run in self.states:
            other = grid[run.commit].get(run.column, run)
            grid[run.commit][run.column] = min(other, run, key=lambda each: WORST_FIRST.index(each.status))
        return grid

    @cached_property
    def histories(self) -> dict[str, list[RunSummary]]:
        """Each cell's runs, the oldest first."""
        found = defaultdict(list)
        for run in reversed(self.runs):
            if run.is_graded:
                found[run.history].append(run)
        return dict(sorted(found.items()))

    def speeds(self) -> list[list[tuple[RunSummary, Speed]]]:
        """Return series of speeds. Within a series only the build differs, and for a matrix's cell also the host."""
        series = defaultdict(list)
        for run in reversed(self.runs):
            for speed in run.speeds:
                fixed = tuple(each for each in speed.conditions if not (run.cell_id and each[0] in _OF_THE_HOST))
                series[run.cell_id, fixed].append((run, speed))
        return sorted(series.values(), key=lambda points: -len(points))


def overview_of(
    found: Gathered,
    is_wanted: Callable[[RunSummary], bool] = lambda run: True,
    objection: Callable[[Entry], str | None] = lambda entry: None,
) -> Overview:
    """`objection` says why a pass no longer counts. It reads files, so only each cell's latest commit is asked."""
    sealed = Gathered([each for each in found.records if each.is_sealed], [])
    runs = {each.sha256: summarize(each) for each in sealed.records}
    doubts, states, labels = Doubts(found.problems, datetime.now(UTC)), [], Counter[tuple[str, str]]()
    for first, cell in infer_cells(entries_of(sealed)):
        # A cell's runs are all shown under the name, commit and column of the run that defines the cell.
        model = summarize(replace(first.stored, record=first.described_by))
        labels[model.commit, model.cell] += 1
        count = labels[model.commit, model.cell]
        label = model.cell if count == 1 else f"{model.cell} ({cell.mark.id if cell.mark else f'variant {count}'})"
        own, cell_id = {}, cell.mark.id if cell.mark else None
        for entry in cell.entries:
            run = replace(runs[entry.stored.sha256], cell=label, commit=model.commit, is_graded=True, cell_id=cell_id)
            runs[entry.stored.sha256] = run
            if is_wanted(run):
                # A model that cannot be fetched, converted or read says nothing about the backend.
                is_about_the_model = entry.record.failure and entry.record.failure.stage == "model"
                own[entry] = replace(run, column=MODEL_COLUMN if is_about_the_model else model.column)
        if own:
            states.append(_state(own, doubts))
    states.sort(key=lambda state: state.run.started, reverse=True)
    return Overview(list(filter(is_wanted, runs.values())), found.problems, list(_checked(states, objection)))


def _target(record: Record) -> str:
    """Return the program that was watched, or the server that was checked."""
    if record.watch:
        return shlex.join(record.watch.argv)
    return record.server.url if record.server and record.kind == "check-server" else ""


class _State(NamedTuple):
    entry: Entry
    run: RunSummary


def _checked(states: Sequence[_State], objection: Callable[[Entry], str | None]) -> Iterator[RunSummary]:
    """Yield each state's run. The newest of each cell is inconclusive if it is a pass that no longer counts."""
    seen = set()
    for entry, run in states:
        why = objection(entry) if run.status == "pass" and run.history not in seen else None
        seen.add(run.history)
        yield replace(run, status="inconclusive", summary=why, evidence=()) if why else run


def _state(runs: Mapping[Entry, RunSummary], doubts: Doubts) -> _State:
    """Return the run that decides a cell. If no run is evidence for the gate, as after a build, it is the newest."""
    entries = list(runs)
    entry = deciding(entries, lambda each: not each.why_no_evidence)
    if entry and entry.is_pass and (doubt := doubts.about(entry, entries)):
        return _State(entry, replace(runs[entry], status="inconclusive", summary=doubt, evidence=()))
    entry = entry or entries[0]
    return _State(entry, runs[entry])


def summarize(stored: Stored) -> RunSummary:
    record = stored.record
    recipe, failure, offload = record.recipe, record.failure, record.offload
    backend = recipe.backend if recipe else offload.backend or UNKNOWN
    column = f"{backend} ({notes})" if (notes := ", ".join(_caveats(record))) else backend
    model = record.model.filename if record.model else ""
    named = (recipe.model.hf or (recipe.model.path or "").rpartition("/")[2]) if recipe else model
    name = " ".join(filter(None, [recipe.name if recipe else record.kind, record.cell.name if record.cell else None]))
    caveats = (note for note in _caveats(record) if note not in name)
    has_run = record.run or record.watch
    fine = "nothing was run" if record.kind == "build" else f"placement {offload.placement}" if has_run else ""
    fine += f"; not checked: {', '.join(record.not_checked)}" if fine and record.not_checked else ""
    return RunSummary(
        id=record.id,
        started=record.started,
        kind=record.kind,
        status="built" if record.verdict == "pass" and record.kind == "build" else record.verdict,
        commit=version_of(record) or UNKNOWN,
        backend=backend,
        column=column,
        cell=", ".join(filter(None, [name, _target(record)[:60], named, *_artifact_names(record), *caveats])),
        model=model,
        hardware=hardware_of(record),
        summary=fine if record.verdict == "pass" else describe_trouble(record) or "it was killed, or is still running",
        hint=failure.hint if failure else "",
        offload=offload,
        evidence=(failure.evidence if failure and failure.evidence else offload.evidence)[:8],
        speeds=tuple(_speeds(record)),
        stored=stored,
    )


def short(version: str, digits: int = 12) -> str:
    """Shorten the commit that a version starts with. An artifact's label stays whole."""
    return re.sub("^[0-9a-f]{40}", version[:digits], version) if re.match("[0-9a-f]{40}", version) else version


def _artifact_names(record: Record) -> Iterator[str]:
    if (artifact := record.artifact) and record.recipe and record.recipe.artifact:
        yield artifact.name
        if artifact.image and artifact.kind != "image":
            yield f"in {artifact.image.name}"


def _caveats(record: Record) -> Iterator[str]:
    if record.recipe and record.recipe.run.emulate:
        yield f"emulated {record.recipe.run.emulate}"
    if record.watch and any(device.software for device in record.offload.devices):
        yield "software"
    if (recipe := record.recipe) and recipe.has_devices:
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
