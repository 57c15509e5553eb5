"""Every record under some folders. One that is damaged is listed, and does not stop the rest."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from harness.errors import UsageError
from harness.records.store import RECORD, Stored, read
from harness.schema.gate import Damaged

_CHECKED = {"build": 0, "bench": 1}


@dataclass(frozen=True)
class Gathered:
    records: list[Stored]
    """The newest first."""
    damaged: list[Damaged]

    @property
    def edited(self) -> list[Damaged]:
        paths = (each.path for each in self.records if not each.is_sealed)
        return [Damaged(path=str(path), problem="edited after it was written") for path in paths]


def gather(folders: Iterable[Path]) -> Gathered:
    records: dict[tuple[str, str], Stored] = {}
    damaged: list[Damaged] = []

    def unreadable(error: OSError) -> None:
        damaged.append(Damaged(path=str(error.filename), problem=str(error.strerror)))

    for path, has_logs in sorted(_paths(folders, unreadable)):
        try:
            stored = read(path)
        except UsageError as error:
            problem = error.summary.removeprefix(f"{path}: ")
            damaged.append(Damaged(path=str(path), problem=problem, may_hide_a_run=has_logs))
        else:
            records.setdefault((stored.record.id, stored.sha256), stored)  # a copy is no second attempt
    return Gathered(sorted(records.values(), key=lambda each: each.record.started, reverse=True), damaged)


def _paths(tops: Iterable[Path], unreadable: Callable[[OSError], None]) -> Iterator[tuple[Path, bool]]:
    seen = set()
    for parent, folders, names in (step for top in tops for step in os.walk(top, onerror=unreadable, followlinks=True)):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
        elif RECORD in names or any(name.endswith(".observed.json") for name in names):
            yield Path(parent, RECORD), any(name.endswith(".log") for name in names)
        seen.add(real)


class _Attempt(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def verdict(self) -> str: ...


Attempt = TypeVar("Attempt", bound=_Attempt)
Key = TypeVar("Key", bound=Hashable)


def latest_by(newest_first: Sequence[Attempt], key: Callable[[Attempt], Key]) -> dict[Key, Attempt]:
    """The newest attempt for each key. A pass does not replace an attempt that checked more, as a run does a build."""
    found: dict[Key, Attempt] = {}
    for older in newest_first:
        newer = found.setdefault(key(older), older)
        if newer.verdict == "pass" and _CHECKED.get(newer.kind, 2) < _CHECKED.get(older.kind, 2):
            found[key(older)] = older
    return found
