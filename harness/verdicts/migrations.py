"""Records of evidence format 1, which lack some observations. What can be is rebuilt from the record."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from harness.checks import old_arithmetic, operations, requests
from harness.checks.evidence import TARGET, Observed, Process
from harness.checks.placement.check import check_placement
from harness.checks.process import RUN
from harness.features.arithmetic.checks import arithmetic, backend_ops
from harness.features.originals.checks import tokenizer
from harness.features.run.checks import canary
from harness.features.server.checks import adapters, client, identity, placement, score, template
from harness.features.speed.checks import speed
from harness.parsers.llama_log import read_facts
from harness.records.run_folder import StoredEvidence, observed
from harness.schema.build import RESULTS, SERVER
from harness.schema.observation import BackendOps, Observation
from harness.schema.recipe import Expectations, ModelSettings, Pin, Recipe
from harness.schema.record import Record
from harness.schema.server_observations import Sample, ScoredSet, ServerTarget, TemplateComparison
from harness.schema.server_settings import ServerSettings
from harness.schema.speed_observations import Measured, SearchEnding
from harness.verdicts.table import CHECKS

LATER_CHECKS = (adapters.NAME, canary.NO_FLASH_ATTENTION, arithmetic.QUICK)
"""A pass of this format may lack these."""
_NO_EVIDENCE = (requests.HEALTH, identity.NAME, adapters.NAME, client.NAME, "bisect")
_NEWER_FILES = tuple(map(observed, (TARGET, requests.HEALTH, identity.NAME, "bench-001", operations.NAME, "bisect")))
_ANY_PLACEMENT = Expectations(software_device=True)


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

    def taken_as_recorded(self) -> set[str]:
        """Return the checks for which this record has no evidence, or which it does not need."""
        record = self.record
        settings = record.recipe.witnesses.model_dump() if record.recipe else {}
        unavailable = [name for name in (operations.NAME, arithmetic.NAME) if self._statuses.get(name) == "unavailable"]
        names = {*_NO_EVIDENCE, *(name for name in unavailable if settings.get(name) == "on")}
        names |= {rule.name for rule in CHECKS if rule.need(self) == "off"}
        if record.kind == "check-server":
            names |= {placement.NAME, *(() if record.recipe else (score.NAME, tokenizer.OF_SERVER))}
        return names

    def logs_that_differ(self) -> Iterator[str]:
        """Yield a problem for each log that has no observation, and does not show the devices that the record names."""
        record = self.record
        stated = [(row.log, row.offload) for row in (record.bench.rows if record.bench else ()) if row.samples]
        if record.kind == "check-server" and self._statuses.get(placement.NAME) == "pass":
            stated.append((requests.LOG, record.offload))
        for log, offload in stated:
            seen = Observation(log_format="foreign", status=None, model_path=None, table=None)
            facts = self.parse(log, read_facts)
            found, _ = check_placement(Process(seen, facts), _ANY_PLACEMENT, None)
            names = [{device.name for device in each.devices} for each in (found, offload)]
            if not facts.load.is_real or names[0] != names[1]:
                yield f"{log} does not show placement {offload.placement}"

    def _rebuild(self, run: Observation | None) -> Iterator[tuple[str, BaseModel]]:
        record, statuses = self.record, self._statuses
        if run:
            yield from self._processes(run)
        if record.kind == "check-server":
            recipe = None if record.recipe else _recipe_that_demands_nothing()
            yield TARGET, ServerTarget(recipe=recipe, expect=_ANY_PLACEMENT, backend=None, commit=None, placement="off")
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
        if observed(arithmetic.NAME) in record.files:
            sides = ("cpu", *old_arithmetic.PHASES)
            yield from ((f"{arithmetic.NAME}-{side}", run.model_copy(update={"program": RESULTS})) for side in sides)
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
            yield placement.PROCESS, seen


def _recipe_that_demands_nothing() -> Recipe:
    return Recipe(source=Pin(commit="0" * 40), backend="cpu", model=ModelSettings(path=None), server=ServerSettings())
