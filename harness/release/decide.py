"""Decide whether every required cell has a passing record."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

from harness.llama_flags import ROUTER, has_effect
from harness.recipe.inputs import by_key
from harness.records.fingerprint import HashOf, LocalInputs
from harness.records.history import UNKNOWN_SOURCE, Doubts, Entry, commit_of, deciding, entries_of
from harness.records.settings import Settings, describe_difference
from harness.records.store import Gathered, Stored
from harness.release.cell_match import CellHistory, CellIndex, differences
from harness.release.cells import Cell, is_named
from harness.release.variants import of_the_same_files, on_other_cpus, variants_with
from harness.schema.matrix import CellResult, Gate, Status, Waiver
from harness.schema.printed import Audit
from harness.schema.recipe import Recipe
from harness.schema.record import VARIANT, CellMark, Record
from harness.schema.settings import ServerSettings


@dataclass(frozen=True)
class Policy:
    now: datetime
    max_age: timedelta
    waivers: Sequence[Waiver]
    audit: Callable[[Stored], Audit]
    hash_of: HashOf
    hash_of_artifact: Callable[[Recipe], str | None] = lambda recipe: None
    """Returns the hash of the artifact that a recipe names, if that is on this host."""
    checks_signatures: bool = False


def result_of(cell: Cell, status: Status, reason: str = "", record: str | None = None) -> CellResult:
    named = cell.recipe.artifact
    about: dict[str, Any] = {"commit": cell.recipe.source.commit, "artifact": (named.sha256 or "") if named else None}
    return CellResult(id=cell.id, required=cell.traits.required, status=status, reason=reason, record=record, **about)


def mark_of(cell: Cell) -> CellMark:
    return CellMark(id=cell.id, name=cell.name)


def describe_trouble(record: Record) -> str:
    """Return a record's failure, or else what it could not decide."""
    if record.failure:
        return f"{record.failure.class_}: {record.failure.summary}"
    return "; ".join(check.detail for check in record.checks if check.status == "inconclusive")


def hardware_of(record: Record) -> str:
    devices = Counter(each.description or each.name for each in record.offload.devices)
    named = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in devices.items())
    if emulated := record.recipe and record.recipe.run.emulate:
        return ", ".join(filter(None, [named, f"emulated {emulated}"]))
    return named or record.host.cpu


def gate(cells: Sequence[Cell], found: Gathered, policy: Policy) -> Gate:
    decider = CellDecider(cells, found, policy)
    results = tuple(_apply_waivers(decider.decide(cell), cell, policy) for cell in cells)
    gaps = [each.id for each in results if each.blocks]
    waived, required = sum(bool(each.waiver) for each in results), sum(each.required for each in results)
    is_pass = not gaps and any(each.status == "pass" for each in results)
    if is_pass:
        summary = f"{required - waived} required cells have passed{f', and {waived} are waived' if waived else ''}"
        if unchecked := dict.fromkeys(name for each in results if each.required for name in each.not_checked):
            summary += f"; not checked: {', '.join(unchecked)}"
        summary += "" if policy.checks_signatures else "; signatures not checked"
    elif not found.records:
        summary = "there are no records"
    else:
        summary = f"no passing record for {', '.join(gaps) or 'any cell'}"
    return Gate(
        verdict="pass" if is_pass else "fail",
        summary=summary,
        signatures_checked=policy.checks_signatures,
        cells=results,
        damaged=found.problems,
    )


class CellDecider:
    """Gives each cell of a matrix its state, from the records."""

    def __init__(self, cells: Sequence[Cell], found: Gathered, policy: Policy) -> None:
        """`cells` must be the whole matrix, because a plain run counts only if it fits no other cell."""
        self._policy, self._doubts = policy, Doubts(found.problems, policy.now)
        self._here = {cell.id: policy.hash_of_artifact(cell.recipe) for cell in cells if cell.recipe.artifact}
        self._histories: dict[str, CellHistory] = {}
        for cell in cells:
            digest = (cell.recipe.artifact.sha256 or self._here[cell.id]) if cell.recipe.artifact else None
            self._histories[cell.id] = CellHistory(mark_of(cell), Settings.of_recipe(cell.recipe, digest))
        self._index = CellIndex(self._histories.values())
        self._similar: dict[tuple[str | None, ...], Entry] = {}
        self._by_mark: dict[str, list[Entry]] = defaultdict(list)
        self._entries = entries_of(found)
        for entry in self._entries:
            for history in self._index.cells_for(entry):
                history.entries.append(entry)
            mark = entry.described_by.cell
            for by_hash in {False, bool(entry.settings.artifact)}:
                self._similar.setdefault(_likeness(entry.settings.recipe, mark.id if mark else None, by_hash), entry)
            if mark:
                self._by_mark[mark.id].append(entry)

    def decide(self, cell: Cell) -> CellResult:
        found, digest = self._decide(cell), self._histories[cell.id].settings.artifact
        return found.model_copy(update={"artifact": digest}) if digest else found

    def _decide(self, cell: Cell) -> CellResult:
        """The newest run decides. If it is inconclusive or altered, an older pass does not replace it."""
        history, inputs = self._histories[cell.id], LocalInputs(cell.recipe, self._policy.hash_of)
        if (here := self._here.get(cell.id)) and here != history.settings.artifact:
            reason = f"the artifact on this host has the hash {here[:12]}, not artifact.sha256"
            return result_of(cell, "missing", reason)
        objection = cache(lambda entry: next(self._objections(entry, cell.recipe, inputs), None))
        # What an edited record says of itself cannot excuse it.
        newest = deciding(history.entries, lambda entry: not (entry.stored.is_sealed and objection(entry)))
        if newest is None:
            entry = history.entries[0] if history.entries else self._most_similar(cell)
            if entry is None:
                subject = "artifact" if cell.recipe.artifact else "commit"
                return result_of(cell, "missing", f"no record of this {subject} and recipe")
            why = self._why_not_assigned(entry, history) or objection(entry)
            return result_of(cell, "missing", f"the newest record does not count: {why}", entry.record.id)
        sealed = [each for each in history.entries if each.stored.is_sealed]
        flaky = all(
            any(each.record.verdict == verdict and not objection(each) for each in sealed)
            for verdict in ("fail", "pass")
        )
        record, audited = newest.record, self._policy.audit(newest.stored)
        result = result_of(cell, *self._status(newest, audited, history), record.id)
        unchecked = (*record.not_checked, *inputs.absent_files(record)) if result.status == "pass" else ()
        result = result.model_copy(update={"flaky": flaky, "not_checked": unchecked, "signed_by": audited.signed_by})
        if result.status == "pass" and (cell.traits.variants or variants_with(record, "unavailable")):
            return self._with_variants(result, cell, record, [each for each in sealed if not objection(each)])
        return result

    def _with_variants(self, result: CellResult, cell: Cell, record: Record, own: Sequence[Entry]) -> CellResult:
        """A pass says nothing of a variant that its CPU cannot execute, and so replaces no failure on another CPU."""
        policy = self._policy
        recent = (each for each in self._entries if policy.now - each.time <= policy.max_age)
        others = on_other_cpus(record, [*own, *of_the_same_files(record, recent)])
        for failed in (each.record for each in others if each.record.failure):
            reason = f"on {failed.host.cpu}, whose variants the newer pass could not run: {describe_trouble(failed)}"
            return result_of(cell, "fail", reason, failed.id)
        sound = (each.record for each in others if policy.audit(each.stored).result == "sound")
        ran = {name for each in (record, *sound) for name in variants_with(each, "confirmed")}
        if lacking := [name for name in cell.traits.variants if name not in ran]:
            shipped = ", ".join(sorted(ran | variants_with(record, "unavailable"))) or "none"
            reason = f"no host has passed the variant {', '.join(lacking)}; the binaries have {shipped}"
            return result_of(cell, "missing", reason, record.id)
        unchecked = tuple(name for name in result.not_checked if name not in {VARIANT + each for each in ran})
        return result.model_copy(update={"not_checked": unchecked})

    def needs_another_run(self, cell: Cell) -> bool:
        """Whether the cell has been tried and has not passed. At a new commit, its last run at any commit decides."""
        if (status := self.decide(cell).status) != "missing":
            return status != "pass"
        if any(each.record.kind == "verify" for each in self._histories[cell.id].entries):
            return True
        last = deciding(self._by_mark[cell.id], lambda entry: not entry.is_pass or entry.record.kind == "verify")
        if last is None:
            return self._doubts.has_damaged_run(cell.recipe.name)
        # A pass at this commit that does not count had other settings.
        is_of_this_version = bool(cell.recipe.artifact) or commit_of(last.described_by) == cell.recipe.source.commit
        return not last.is_pass or is_of_this_version

    def is_current(self, cell: Cell, record_id: str) -> bool:
        """Whether a run that this host made of the cell had today's recipe and files, and has not been overtaken."""
        history, inputs = self._histories[cell.id], LocalInputs(cell.recipe, self._policy.hash_of)
        entry = next((each for each in history.entries if each.record.id == record_id), None)
        if entry is None or not entry.stored.is_sealed:
            return False
        record = entry.record
        if any(inputs.changed_files(record)) or inputs.absent_files(record):
            return False
        if record.kind != "build" and inputs.model_difference(record.model):
            return False
        if not entry.is_pass:
            # A looser expectation or a longer timeout may be the fix, so here every setting must be the same.
            is_same = entry.settings.shown == history.settings.shown and not entry.why_no_evidence
            return is_same and entry is history.entries[0]
        if record.kind == "build":
            return entry is history.entries[0]
        return self.decide(cell).status == "pass"

    def _most_similar(self, cell: Cell) -> Entry | None:
        marks, by_hash = [cell.id] if cell.name else [cell.id, None], cell.recipe.artifact is not None
        found = (self._similar.get(_likeness(cell.recipe, mark, by_hash)) for mark in marks)
        return max(filter(None, found), key=lambda entry: entry.time, default=None)

    def _why_not_assigned(self, entry: Entry, history: CellHistory) -> str | None:
        if entry in history.entries:
            return None
        if key := next(differences(entry, history.settings), None):
            return describe_difference(key, entry.settings, history.settings)
        ids = [each.mark.id for each in self._index.fitting(entry) if each.mark]
        return f"it fits {len(ids)} cells, such as {' and '.join(ids[:2])}; run each with `matrix --only`"

    def _objections(self, entry: Entry, recipe: Recipe, inputs: LocalInputs) -> Iterator[str]:
        """Yield why a record with the cell's settings does not count. A failure counts whatever its files held."""
        record, age = entry.record, self._policy.now - entry.time
        if why := entry.why_no_evidence:
            yield why
        if recipe.artifact is None and commit_of(entry.described_by) is None:
            yield UNKNOWN_SOURCE
        if (source := entry.described_by.source) and source.commit != recipe.source.commit:
            yield "its binaries are of another commit"
        if age > self._policy.max_age:
            yield f"it is {age / timedelta(days=1):.1f} days old"
        if not entry.is_pass:
            return
        if not recipe.expect.software_device and any(each.software for each in record.offload.devices):
            yield "it ran on a software device"
        yield from _objections_to_model(record, recipe, inputs)
        yield from inputs.changed_files(record)
        for setting in filter(partial(_is_of_the_release, recipe), inputs.absent_files(record)):
            yield f"the file of {setting} is not on this host, and its name proves nothing"

    def _status(self, entry: Entry, audited: Audit, history: CellHistory) -> tuple[Status, str]:
        record = entry.record
        if audited.result != "sound" and not (audited.result == "untrusted" and record.failure):
            return "inconclusive", describe_audit(audited)
        if not entry.is_pass:
            return "fail" if record.failure else "inconclusive", describe_trouble(record)
        if audited.lacks:
            return "missing", f"the newest record does not count: a pass now needs {', '.join(audited.lacks)}"
        if doubt := self._doubts.about(entry, history.entries, [history.settings.recipe.name]):
            return "inconclusive", doubt
        return "pass", hardware_of(record)


def _is_of_the_release(recipe: Recipe, setting: str) -> bool:
    """Whether a setting's file decides the answers. Others, such as a toolchain file, belong to one machine."""
    name, _, last = setting.rpartition(".")
    server = recipe.server or ServerSettings()
    if args := {"run.args": recipe.run.args, "server.args": server.args, "server.command": server.command}.get(name):
        last = "".join(args[int(last) - 1 : int(last)])  # its flag
    is_read = ROUTER.has(last) or has_effect(last, "templates", "adds a model", "changes weights", "steers output")
    return is_read or setting.startswith(
        ("server.template", "server.held_out", "server.client", "source.", "bench.text")
    )


def _likeness(recipe: Recipe, cell_id: str | None, by_hash: bool) -> tuple[str | None, ...]:
    """Return a key for records that a user may have meant for a cell, whatever their other settings."""
    return (recipe.backend, None if by_hash else recipe.source.commit, recipe.name, cell_id)


def _objections_to_model(record: Record, recipe: Recipe, inputs: LocalInputs) -> Iterator[str]:
    """A file's name proves nothing: a new fine-tune usually has its predecessor's."""
    model, settings = record.model, recipe.model
    if settings.hf and not (settings.sha256 or re.fullmatch("[0-9a-f]{40}", settings.revision or "")):
        yield f"{settings.hf} can change: give the recipe a commit as model.revision, or model.sha256"
    for key, _, extra in by_key(settings):
        if extra.path.startswith("hf:") and not (extra.sha256 or re.search("@[0-9a-f]{40}", extra.path)):
            yield f"{extra.path} can change: give model.{key} a commit after an @, or a sha256"
        elif extra.path.startswith("/") and not (extra.sha256 or Path(extra.path).exists()):
            yield f"{Path(extra.path).name} is not on this host, and model.{key} has no sha256 to compare with"
    # In an older record, model.sha256 may be that of the first shard alone.
    if not (model and model.sha256 == settings.sha256):
        is_elsewhere = settings.sha256 and not inputs.has_model()
        if not is_elsewhere and (difference := inputs.model_difference(model)):
            yield difference


def why_outdated(entry: Entry, hash_of: HashOf) -> str | None:
    """Return why a pass is not of the files that its own recipe names on this host. Absent files are skipped."""
    record, recipe = entry.record, entry.settings.recipe
    inputs = LocalInputs(recipe, hash_of)
    is_pinned = record.model and record.model.sha256 == recipe.model.sha256
    other_model = inputs.model_difference(record.model) if inputs.has_model() and not is_pinned else None
    named, artifact = recipe.artifact, record.artifact
    is_file = artifact and artifact.kind in ("archive", "wheel")
    here = {hash_of(Path(path)) for path in named.paths} if named and is_file else set()
    if artifact and here - {None, artifact.sha256, *artifact.parts.values()}:
        return f"it verified another {artifact.name} than the one here"
    return other_model or next(inputs.changed_files(record), None)


def describe_audit(audited: Audit) -> str:
    what = "is unfinished" if audited.result == "unfinished" else f"fails its audit as {audited.result}"
    return f"the newest record {what}: {audited.problems[0]}"


def _apply_waivers(result: CellResult, cell: Cell, policy: Policy) -> CellResult:
    waivers = sorted((each for each in policy.waivers if is_named(cell, each.cell)), key=lambda each: each.until)
    if not (waivers and result.blocks):
        return result
    if (last := waivers[-1]).holds_at(policy.now):
        return result.model_copy(update={"waiver": last})
    return result.model_copy(update={"reason": f"{result.reason}; its waiver ended on {last.until}"})
