"""What each record is evidence of, and which record decides a cell. `gate`, `matrix` and `report` share this."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property

from harness.errors import Exit
from harness.records.settings import Settings
from harness.records.store import Gathered, Stored, folder_name, run_named_by
from harness.schema.matrix import Damaged
from harness.schema.record import Record

UNKNOWN_SOURCE = "its binaries are of unknown source"
_CLOCK_SKEW = timedelta(hours=1)
_FILE_TIME_STEP = timedelta(seconds=2)
_HOW_MUCH_IS_CHECKED = {"build": 0, "verify": 2}


@dataclass(frozen=True, eq=False)
class Entry:
    """One record, as evidence about one recipe."""

    stored: Stored
    described_by: Record
    """The record that says what ran. For `compare`, it is the record of the side that failed."""
    settings: Settings

    @property
    def record(self) -> Record:
        return self.stored.record

    @property
    def is_pass(self) -> bool:
        return self.record.verdict == "pass"

    @property
    def time(self) -> datetime:
        """When a pass started or another run ended, so that a failure outranks a pass that overlaps it."""
        record = self.record
        return record.started if self.is_pass else max(record.started, record.finished or record.started)

    @cached_property
    def earliest(self) -> datetime:
        """`time`, or the time of the record's file if that shows that the run's clock was ahead."""
        with suppress(OSError, OverflowError, ValueError):
            written = datetime.fromtimestamp(self.stored.path.stat().st_mtime, UTC)
            return written if written + _FILE_TIME_STEP < self.time else self.time
        return self.time

    @property
    def ignored_keys(self) -> tuple[str, ...]:
        """Prefixes of the settings that do not bear on the result, because their stage is not the one that failed."""
        record = self.record
        if record.kind != "verify":
            return ("server.", "bench.", "compare.")
        if record.failure is None:
            return ()
        return tuple(
            f"{stage}." for stage in ("server", "bench", "compare") if record.failure.stage not in (stage, "compare")
        )

    @property
    def why_no_evidence(self) -> str | None:
        """Why the record says nothing about any cell, for better or worse."""
        record = self.record
        if commit_of(self.described_by) is None and self.described_by.artifact is None:
            return UNKNOWN_SOURCE
        if record.failure:
            return None
        if record.exit_code == Exit.PREREQUISITE:
            return "its host lacked a prerequisite"
        if record.exit_code == Exit.USAGE:
            return "its command line had a mistake"
        is_undecided_run = record.kind == "bench" and record.exit_code == Exit.INCONCLUSIVE and not record.bench
        if record.kind == "verify" or is_undecided_run:
            return None
        return "it is of a build alone" if record.kind == "build" else f"it is of `{record.kind}`, not `verify`"


def commit_of(record: Record) -> str | None:
    """Return the commit that a record is evidence about. Binaries from --bin-dir have none, except a valid pack."""
    if record.source:
        return record.source.commit
    # Records without a subject show --bin-dir only by a build without a source, or by a pack that was refused.
    refused_pack = record.failure and (record.failure.class_, record.failure.stage) == ("source", "build")
    if record.subject not in (None, "source") or record.build or refused_pack or record.kind == "check-server":
        return None
    return record.recipe.source.commit if record.recipe else None


def version_of(record: Record) -> str | None:
    """Return what reports list a record under: its commit, with any patches, or else its artifact."""
    if (commit := commit_of(record)) is None:
        return record.artifact.label if record.artifact else None
    if patches := record.source.patches if record.source else ():
        return f"{commit}+patched-{hashlib.sha256(''.join(each.sha256 for each in patches).encode()).hexdigest()[:6]}"
    return f"{commit}+patched" if record.recipe and record.recipe.source.patches else commit


def entries_of(found: Gathered) -> list[Entry]:
    """Return the records that may bear on a cell, the newest first. Equal recipes share one `Settings`."""
    by_id = {each.record.id: each.record for each in found.records}
    shared: dict[object, Settings] = {}
    entries = []
    for stored in found.records:
        if (record := _record_of_what_ran(stored.record, by_id.get)) and record.recipe:
            digests = record.fingerprint.secrets if record.fingerprint else {}
            # JSON is the fastest key, but a place may be a path that is not text.
            named, verified = record.recipe.artifact, record.artifact
            artifact = named.sha256 if named and named.sha256 else verified.sha256 if verified else None
            key = (record.recipe.model_dump_json(exclude={"source"}), record.recipe.source, artifact, *digests.items())
            if key not in shared:
                shared[key] = Settings.of_record(record.recipe, digests, artifact)
            entries.append(Entry(stored, record, shared[key]))
    return sorted(entries, key=lambda each: (each.time, not each.is_pass), reverse=True)


def _record_of_what_ran(record: Record, find: Callable[[str], Record | None]) -> Record | None:
    """`compare` and `bisect` verify each build in a record of its own. Only a timed process can fail outside it."""
    if record.kind in ("verify", "build", "bench") or (record.kind == "tune" and record.failure):
        return record
    if record.kind == "compare" and record.comparison and record.bench:
        for row in record.bench.rows:
            if row.failure:
                return find(record.comparison.b if row.varied.get("side") == "B" else record.comparison.a)
    return None


def deciding(entries: Sequence[Entry], counts: Callable[[Entry], bool]) -> Entry | None:
    """Return the entry that gives a cell its state: the newest that `counts`. `entries` has the newest first.

    Once a cell has been verified, only `verify` clears a failure. Until then, a pass clears the failure of a command
    that checks no more, so that a build which is fixed stops showing as failed. The result is then `None`.
    """
    cleared = -1
    is_verified = any(each.record.kind == "verify" and not each.why_no_evidence for each in entries)
    for entry in entries:
        checked = _HOW_MUCH_IS_CHECKED.get(entry.record.kind, 1)
        if checked > cleared and counts(entry):
            return entry
        if entry.is_pass and not is_verified:
            cleared = max(cleared, checked)
    return None


class Doubts:
    """Finds reasons to think that a pass is not its cell's newest run."""

    def __init__(self, problems: Iterable[Damaged], now: datetime) -> None:
        self._now = now
        self._by_name: dict[str | None, list[tuple[str, Damaged]]] = defaultdict(list)
        for each in problems:
            if named := run_named_by(each):
                self._by_name[named["name"]].append((named["started"], each))
            elif each.may_hide_a_run:
                self._by_name[None].append(("", each))

    def about(self, passed: Entry, entries: Sequence[Entry], names: Iterable[str] = ()) -> str | None:
        """`entries` are all those of the cell. `names` are further recipe names that its runs may have."""
        names = {*names, *(each.settings.recipe.name for each in entries)}
        return next(self._about_clocks(passed, entries), None) or next(self._about_damage(passed, names), None)

    def has_damaged_run(self, name: str) -> bool:
        """Whether the folder of a damaged run has this recipe's name."""
        return folder_name(name, self._now).partition("-")[2] in self._by_name

    def _about_clocks(self, passed: Entry, entries: Sequence[Entry]) -> Iterator[str]:
        if passed.time > self._now + _CLOCK_SKEW:
            yield "the newest record is dated in the future, and so hides any later failure"
        if passed.time > self._now or passed.earliest < passed.time:
            for each in entries:
                may_be_later = passed.time > self._now or each.earliest > passed.earliest
                if may_be_later and not (each.is_pass or each.why_no_evidence):
                    yield f"the newest record was dated in the future, and {each.record.id} may be a later failure"

    def _about_damage(self, passed: Entry, names: Iterable[str]) -> Iterator[str]:
        """Only its folder's name still tells when a damaged run started, and with which recipe."""
        found = [each for _, each in self._by_name.get(None, ())[:1]]
        for name in sorted(names):
            since, _, plain = folder_name(name, min(passed.earliest, self._now).astimezone(UTC)).partition("-")
            found += (each for started, each in self._by_name.get(plain, ()) if started >= since)
        yield from (f"a later run may be hidden in {each.path}: {each.problem}" for each in found)
