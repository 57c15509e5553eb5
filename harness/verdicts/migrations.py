"""The evidence of earlier releases, for `audit`. What format 1 did not store is rebuilt from its record."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from harness.checks import operations, requests
from harness.checks.ending import judge_crash
from harness.checks.evidence import RUN, TARGET, Evidence, Observed, Process, process_of, recipe_of
from harness.checks.outcome import Outcome, as_required, confirmed, contradicted, unavailable
from harness.checks.placement.check import check_placement, offload_of
from harness.checks.process import ANY_PLACEMENT
from harness.features.arithmetic.checks import backend_ops, logits
from harness.features.arithmetic.checks.logits import check_arithmetic
from harness.features.originals.checks import tokenizer
from harness.features.server.checks import adapters, client, identity, process, score, template
from harness.features.speed import checks as speed
from harness.parsers.llama_log import read_facts
from harness.records.run_folder import StoredEvidence, observed
from harness.schema.build import RESULTS, SERVER
from harness.schema.observation import BackendOps, Distances, Observation
from harness.schema.recipe import ModelSettings, Pin, Recipe
from harness.schema.record import Record
from harness.schema.server import Sample, ScoredSet, ServerTarget, TemplateComparison
from harness.schema.settings import ServerSettings
from harness.schema.speed import Measured, SearchEnding
from harness.verdicts.judge import CHECKS, Judgement

_NO_EVIDENCE = (requests.HEALTH, identity.NAME, adapters.NAME, client.NAME, "bisect")
_NEWER_FILES = tuple(map(observed, (TARGET, requests.HEALTH, identity.NAME, "bench-001", operations.NAME, "bisect")))
_ARITHMETIC, _PHASES = logits.NAME, ("prompt", "decode")


def is_old(record: Record) -> bool:
    """Whether the record has evidence format 1, and nothing that only a later harness writes."""
    has_newer = record.subject or record.fingerprint or any(name in record.files for name in _NEWER_FILES)
    return record.evidence_format == 1 and not has_newer


class OldEvidence(StoredEvidence):
    def __init__(self, root: Path, record: Record) -> None:
        super().__init__(root, record)
        self._statuses = {check.name: check.status for check in record.checks}
        self._rebuilt = dict(self._rebuild(super().read(RUN, Observation)))

    def read(self, name: str, kind: type[Observed]) -> Observed | None:
        rebuilt = self._rebuilt.get(name)
        return rebuilt if isinstance(rebuilt, kind) else super().read(name, kind)

    def taken_as_recorded(self, judgement: Judgement) -> set[str]:
        """Return the checks for which this record has no evidence, or which it does not need."""
        record = self.record
        settings = record.recipe.witnesses.model_dump() if record.recipe else {}
        unavailable = [name for name in (operations.NAME, _ARITHMETIC) if self._statuses.get(name) == "unavailable"]
        names = {*_NO_EVIDENCE, *(name for name in unavailable if settings.get(name) == "on")}
        names |= {rule.name for rule in CHECKS} - judgement.rules.keys()
        if record.kind == "check-server":
            names |= {process.PLACEMENT, *(() if record.recipe else (score.NAME, tokenizer.OF_SERVER))}
        return names

    def logs_that_differ(self) -> Iterator[str]:
        """Yield a problem for each log that has no observation, and does not show the devices that the record names."""
        record = self.record
        stated = [(row.log, row.offload) for row in (record.bench.rows if record.bench else ()) if row.samples]
        if record.kind == "check-server" and self._statuses.get(process.PLACEMENT) == "pass":
            stated.append((requests.LOG, record.offload))
        for log, offload in stated:
            seen = Observation(log_format="foreign")
            facts = self.parse(log, read_facts)
            found, _ = check_placement(Process(seen, facts), ANY_PLACEMENT, None)
            names = [{device.name for device in each.devices} for each in (found, offload)]
            if not facts.load.is_real or names[0] != names[1]:
                yield f"{log} does not show placement {offload.placement}"

    def _rebuild(self, run: Observation | None) -> Iterator[tuple[str, BaseModel]]:
        record, statuses = self.record, self._statuses
        if run:
            yield from self._processes(run)
        if record.kind == "check-server":
            recipe = None if record.recipe else _recipe_that_demands_nothing()
            yield TARGET, ServerTarget(recipe=recipe, expect=ANY_PLACEMENT, backend=None, commit=None, placement="off")
        if observed(template.OBSERVED) in record.files:
            text = (self.root / observed(template.OBSERVED)).read_bytes()
            samples = TypeAdapter(tuple[Sample, ...]).validate_json(text)
            yield template.OBSERVED, TemplateComparison(whose="the", samples=samples)
        if record.server and (stated := record.server.held_out):
            yield score.NAME, ScoredSet(filename=stated.filename, sha256=stated.sha256, total=stated.total)
        if speed.BENCH in statuses and record.bench:
            yield speed.BENCH, Measured(rows=len(record.bench.rows))
        if record.tuning:
            yield speed.TUNE, SearchEnding(ending="winner")

    def _processes(self, run: Observation) -> Iterator[tuple[str, BaseModel]]:
        """The other processes of a run loaded the same model. Those that gave a result had ended well."""
        record, statuses = self.record, self._statuses
        if statuses.get(operations.NAME) == "confirmed":
            yield operations.NAME, run
        if observed(_ARITHMETIC) in record.files:
            sides = ("cpu", *_PHASES)
            yield from ((f"{_ARITHMETIC}-{side}", run.model_copy(update={"program": RESULTS})) for side in sides)
        if statuses.get(backend_ops.NAME) and record.verdict == "pass":
            logs = [name for name in record.files if name.startswith("backend-ops-")]
            yield backend_ops.NAME, BackendOps(statuses=dict.fromkeys(logs, 0))
        if "server.loaded.json" in record.files and record.server and record.server.argv:
            seen = Observation(
                program=SERVER,
                log_format="json" if "--log-jsonl" in record.server.argv else "text",
                status=None,
                loaded=json.loads((self.root / "server.loaded.json").read_bytes()),
                driver=run.driver,
                model_path=run.model_path,
                table=run.table,
            )
            yield process.PROCESS, seen


def _recipe_that_demands_nothing() -> Recipe:
    return Recipe(source=Pin(commit="0" * 40), backend="cpu", model=ModelSettings(path=None), server=ServerSettings())


def _check_arithmetic(evidence: Evidence) -> Iterator[Outcome]:
    """Before evidence format 4, the witness compared one short text through llama-results."""
    yield from check_arithmetic(evidence)
    if (distances := evidence.read(_ARITHMETIC, Distances)) and (run := process_of(evidence, RUN)):
        witnesses = recipe_of(evidence).witnesses
        outcome = _why_not_compared(evidence, run, distances) or _judge_distances(distances, witnesses.tolerance)
        yield as_required(outcome, witnesses.arithmetic, "output")


def _why_not_compared(evidence: Evidence, run: Process, distances: Distances) -> Outcome | None:
    offload, build = offload_of(run), evidence.record.build
    if not offload.devices:
        return unavailable(_ARITHMETIC, "the model ran on the CPU, so there is nothing to compare")
    if not (build and RESULTS in build.files):
        return unavailable(_ARITHMETIC, f"this llama.cpp has no {RESULTS}")
    for side in ("cpu", *_PHASES):
        if problem := _check_side(evidence, side, "none" if side == "cpu" else offload.placement):
            return problem
    return None if distances.phases.keys() == set(_PHASES) else unavailable(_ARITHMETIC, f"{RESULTS} wrote no logits")


def _check_side(evidence: Evidence, side: str, placement: str) -> Outcome | None:
    """Each process's own log must show `placement`, or the CPU could be compared with itself."""
    name = f"{_ARITHMETIC}-{side}"
    if (process := process_of(evidence, name)) is None:
        return unavailable(_ARITHMETIC, f"{RESULTS} wrote no logits")
    status, facts = process.observation.status, process.log
    if side != "cpu" and (crash := judge_crash(_ARITHMETIC, process)):
        return crash
    if status != 0:
        ending = "it ran out of time" if status is None else f"it ended with status {status}"
        why = facts.failure.summary if facts.failure else ending
        return unavailable(_ARITHMETIC, f"{RESULTS} gave no logits: {why}; see {name}.log")
    found, outcome = check_placement(process, ANY_PLACEMENT, None)
    if found.placement != placement:
        return unavailable(_ARITHMETIC, f"{name}.log shows placement {found.placement}, not {placement}")
    return None if outcome.check.status == "pass" else unavailable(_ARITHMETIC, f"{name}.log: {outcome.check.detail}")


def _judge_distances(distances: Distances, tolerance: float) -> Outcome:
    hint = "Try another driver or commit, and witnesses.backend_ops to find the kernel."
    for phase, error in distances.phases.items():
        if error is None:
            return contradicted(
                _ARITHMETIC, "output", f"the {phase} logits hold NaN or infinity, or are all equal", hint
            )
        if error > tolerance:
            summary = (
                f"the device's {phase} logits differ from the CPU's by {error:.2g}; the tolerance is {tolerance:g}"
            )
            return contradicted(_ARITHMETIC, "output", summary, hint)
    errors = " and ".join(f"{error:.2g} in {phase}" for phase, error in distances.phases.items())
    return confirmed(
        _ARITHMETIC, f"over {distances.tokens} tokens, the logits differ by {errors}; the tolerance is {tolerance:g}"
    )


CHECKS_OF_ANY_FORMAT = tuple(
    row._replace(judge=_check_arithmetic) if row.name == _ARITHMETIC else row for row in CHECKS
)
