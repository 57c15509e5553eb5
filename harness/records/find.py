"""Find every record under some folders. A damaged record is listed, and does not stop the search.

The records of `self-test` are left out.
"""

import gc
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.errors import UsageError
from harness.records.store import RECORD, Stored, read
from harness.schema.gate import Damaged

RUN_FOLDER = re.compile(r"(?P<started>\d{8}T\d{6}Z)-(?P<name>.*)-[0-9a-f]{6}")
_ONLY_IN_A_RUN = (RECORD, "help.log")


@dataclass(frozen=True)
class Gathered:
    records: list[Stored]
    """The newest first."""
    damaged: list[Damaged]

    @cached_property
    def problems(self) -> tuple[Damaged, ...]:
        """The damaged records, then the edited ones."""
        edited = (each.path for each in self.records if not each.is_sealed)
        return (*self.damaged, *(Damaged(path=str(path), problem="edited after it was written") for path in edited))


def gather(folders: Iterable[Path]) -> Gathered:
    records: dict[tuple[str, str], Stored] = {}
    damaged: list[Damaged] = []

    def unreadable(error: OSError) -> None:
        damaged.append(Damaged(path=str(error.filename), problem=str(error.strerror)))

    with _without_collector():
        for folder, was_a_run in sorted(_run_folders(folders, unreadable)):
            path = Path(folder, RECORD)
            try:
                stored = read(path)
            except UsageError as error:
                problem = error.summary.removeprefix(f"{path}: ")
                damaged.append(Damaged(path=str(path), problem=problem, may_hide_a_run=was_a_run))
                continue
            if _is_of_another_run(stored):
                damaged.append(Damaged(path=str(path), problem=f"it is the record of {stored.record.id}"))
            elif not _is_of_a_self_test(stored):
                records.setdefault((stored.record.id, stored.sha256), stored)  # a copy is not a second run
    return Gathered(sorted(records.values(), key=lambda each: each.record.started, reverse=True), damaged)


def _is_of_a_self_test(stored: Stored) -> bool:
    """Its controls are meant to fail. An edit cannot turn another run into one, because the id says so too."""
    return bool(stored.is_sealed and stored.record.self_test and "-self-test-" in stored.record.id)


def _is_of_another_run(stored: Stored) -> bool:
    """Whether the record has replaced that of the run which its folder is named after."""
    folder, own = (RUN_FOLDER.fullmatch(name) for name in (stored.path.parent.name, stored.record.id))
    return bool(folder and own and folder[0] != own[0])


@contextmanager
def _without_collector() -> Iterator[None]:
    """Pause the cycle collector, and keep it from scanning the new objects later. Records have no cycles."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_on:
            gc.enable()


def _run_folders(tops: Iterable[Path], unreadable: Callable[[OSError], None]) -> Iterator[tuple[str, bool]]:
    """Yield each folder that has or had a record, and whether it has logs. An early failure leaves only its name."""
    seen = set()
    for parent, folders, names in (step for top in tops for step in os.walk(top, onerror=unreadable, followlinks=True)):
        if (identity := _identity(parent)) in seen:
            folders.clear()
        elif RUN_FOLDER.fullmatch(parent.rpartition("/")[2]) or any(map(_is_from_a_run, names)):
            yield parent, any(name.endswith(".log") for name in names)
        seen.add(identity)


def _identity(folder: str) -> object:
    """Return a value that is equal for all links to one folder."""
    with suppress(OSError):
        if (stat := os.stat(folder)).st_ino:  # noqa: PTH116
            return stat.st_dev, stat.st_ino
    return os.path.realpath(folder)


def _is_from_a_run(name: str) -> bool:
    return name in _ONLY_IN_A_RUN or name.endswith(".observed.json")
