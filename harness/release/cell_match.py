"""Assign each record to the cells that it counts for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from harness.records.fingerprint import lacked_model
from harness.records.history import Entry, version_of
from harness.records.settings import IMMATERIAL, Settings, differing_keys, is_same
from harness.redaction import HIDDEN
from harness.schema.record import CellMark

_VARIED = ("bench.sweep.", "bench.quants")


@dataclass(frozen=True, eq=False)
class CellHistory:
    """A cell, and the records that are assigned to it."""

    mark: CellMark | None
    """`None` for a recipe that `report` knows only from plain runs."""
    settings: Settings
    entries: list[Entry] = field(default_factory=list)
    """The newest first."""

    @property
    def machine(self) -> str | None:
        return self.mark.name if self.mark else None


class CellIndex:
    """Finds the cells of a record, without comparing it with every cell."""

    def __init__(self, cells: Iterable[CellHistory] = ()) -> None:
        self._ids: set[str] = set()
        self._by_key: dict[tuple[object, ...], list[CellHistory]] = defaultdict(list)
        self._fitting: dict[tuple[object, ...], list[CellHistory]] = {}
        for cell in cells:
            self.add(cell)

    def add(self, cell: CellHistory) -> None:
        self._fitting.clear()
        recipe = cell.settings.recipe
        place = _place(cell.settings, by_hash=recipe.artifact is not None)
        if cell.mark:
            self._ids.add(cell.mark.id)
            self._by_key[*place, "id", cell.mark.id].append(cell)
            self._by_key[*place, "any pin", _without_pin(cell.mark.id)].append(cell)
        if not cell.machine:
            self._by_key[*place, "model", None if recipe.model.sha256 else _model_of(cell.settings)].append(cell)
            self._by_key[*place, "any model"].append(cell)

    def cells_for(self, entry: Entry) -> list[CellHistory]:
        """Return the cells that `entry` counts for. A failure counts for all that fit, a pass only if one does.

        A pack's record may count twice: for the cell of its commit, and for the cell that names the pack.
        """
        groups = [list(group) for _, group in groupby(self.fitting(entry), _names_an_artifact)]
        return [cell for group in groups if len(group) == 1 or not entry.is_pass for cell in group]

    def fitting(self, entry: Entry) -> list[CellHistory]:
        """Return the cells whose settings the run had. Those with its recipe's name go before the others."""
        record, marks = entry.record, (entry.record.cell, entry.described_by.cell)
        result = (entry.is_pass, record.failure and record.failure.stage, lacked_model(record))
        key = (entry.settings, record.kind, *result, *marks)
        if key not in self._fitting:
            self._fitting[key] = []
            for by_hash in (False, True) if entry.settings.artifact else (False,):
                candidates = self._candidates(entry, by_hash)
                cells = [cell for cell in candidates if not any(differences(entry, cell.settings))]
                named = [cell for cell in cells if cell.settings.recipe.name == entry.settings.recipe.name]
                self._fitting[key] += named or cells
        return self._fitting[key]

    def _candidates(self, entry: Entry, by_hash: bool) -> list[CellHistory]:
        place, mark = _place(entry.settings, by_hash), entry.described_by.cell
        if mark:
            # --pin gives a cell another id. An id that this matrix does not have may be such a name for one of its own.
            key = ("id", mark.id) if mark.id in self._ids else ("any pin", _without_pin(mark.id))
            return [cell for cell in self._by_key.get((*place, *key), ()) if cell.machine == mark.name]
        if HIDDEN in (model := _model_of(entry.settings)):
            return self._by_key.get((*place, "any model"), [])
        return [cell for name in (model, None) for cell in self._by_key.get((*place, "model", name), ())]


def infer_cells(entries: Sequence[Entry]) -> list[tuple[Entry, CellHistory]]:
    """Group entries into cells without a matrix. Each cell comes with the entry whose settings define it.

    The newest record with a cell's id defines that cell. A plain run that counts for no cell so far defines another.
    """
    indexes: dict[str | None, CellIndex] = defaultdict(CellIndex)
    cells: dict[object, tuple[Entry, CellHistory]] = {}
    # Verified recipes come first, so that a failed `bench` finds its cell.
    plain = [each for each in reversed(entries) if not each.described_by.cell]
    plain.sort(key=lambda each: each.record.kind != "verify")
    for entry in (*(each for each in entries if each.described_by.cell), *plain):
        mark, commit = entry.described_by.cell, version_of(entry.described_by)
        key = (commit, (mark.id, entry.settings.artifact) if mark else entry.settings)
        found = [] if mark else indexes[commit].cells_for(entry)
        if not found and key not in cells:
            cells[key] = entry, CellHistory(mark, entry.settings)
            indexes[commit].add(cells[key][1])
        for cell in found or [cells[key][1]]:
            cell.entries.append(entry)
    position = {entry: index for index, entry in enumerate(entries)}
    for _, cell in cells.values():
        cell.entries.sort(key=position.__getitem__)
    return list(cells.values())


def differences(entry: Entry, wanted: Settings) -> Iterator[str]:
    """Yield the key of each setting that keeps `entry` from counting for a cell."""
    found, record = entry.settings, entry.record
    yield from differing_keys(found, wanted, is_pass=entry.is_pass, ignored=entry.ignored_keys)
    # These settings do not change what a pass means, but a wrong value for them is enough to fail a run.
    stage = record.failure.stage if record.failure and not record.cell else None
    keys = ["source.from"] if stage == "source" else []
    if stage == "bench" and record.kind == "bench":
        keys = [key for key in found.values if key.startswith(_VARIED)]
    yield from (key for key in keys if not is_same(key, found, wanted, is_pass=False))
    path = found.recipe.model.path or ""
    if stage == "model" and lacked_model(record) and HIDDEN not in path and path != wanted.recipe.model.path:
        yield "model.path"


def _names_an_artifact(cell: CellHistory) -> bool:
    return cell.settings.recipe.artifact is not None


def _place(settings: Settings, by_hash: bool) -> tuple[object, ...]:
    """Return settings that must be equal in a record and its cell, and can hold no secret."""
    numbers = (item for item in settings.values.items() if item[0].startswith("run.") and isinstance(item[1], int))
    exact = frozenset(item for item in numbers if not item[0].startswith(IMMATERIAL))
    return settings.recipe.backend, settings.artifact if by_hash else settings.recipe.source.commit, exact


def _model_of(settings: Settings) -> str:
    return str(settings.values.get("model.path") or settings.values.get("model.hf"))


def _without_pin(cell_id: str) -> str:
    return re.sub(r"@[^+]*", "@", cell_id, count=1)
