"""Measured runs become rows of the record, each with its conditions."""

import hashlib
import json
import re
import shlex
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.analysis.speed import NAME
from harness.checks.outcome import Outcome, failed, verdict_of
from harness.checks.placement.from_log import judge_placement
from harness.models.gguf_file import Model
from harness.observers.resource_usage import Monitor
from harness.parsers.log_facts import LogFacts
from harness.records.recorder import Attempt
from harness.schema.build import BENCH, SERVER
from harness.schema.offload import Offload
from harness.schema.recipe import Recipe
from harness.schema.run_settings import SETTINGS, RunSettings
from harness.schema.speed import Bench, Row, SpeedTest, Usage
from harness.steps.run_model import Rig, imitates_log, tensor_table
from harness.system import environment

_CORE = re.compile(r"lib(llama|ggml[\w-]*)\.(so|dylib)")


@dataclass(frozen=True)
class TimedProcess:
    """One process. What it showed is filled in as it becomes known."""

    recipe: Recipe
    rig: Rig
    varied: dict[str, str]
    log: Path
    argv: tuple[str, ...] = ()
    offload: Offload = field(default_factory=Offload)
    found: Mapping[str, object] = field(default_factory=dict)
    """The conditions that only the program could tell."""
    not_applied: Sequence[str] = ()
    """What the recipe asked for in vain. `recipe` is without it."""

    def monitor(self) -> Monitor:
        return Monitor(self.rig.box.env, on_gpu=self.recipe.backend != "cpu")


@dataclass(frozen=True)
class Ledger:
    attempt: Attempt
    model: Model

    def next_run(self, recipe: Recipe, rig: Rig, varied: dict[str, str]) -> TimedProcess:
        return TimedProcess(recipe, rig, varied, self.attempt.folder / f"bench-{len(rows_of(self.attempt)) + 1:03}.log")

    def placement(self, facts: LogFacts, is_text: bool) -> Offload:
        if is_text and imitates_log(self.model):
            return Offload(summary="text in the model imitates log lines, and this program logs no JSON")
        return judge_placement(facts, tensor_table(self.model))

    def keep(
        self,
        run: TimedProcess,
        work: SpeedTest,
        outcome: Outcome,
        usage: Usage,
        samples: Sequence[float] = (),
        **more: Any,
    ) -> Row:
        if not self.model.is_unchanged():
            outcome = failed(NAME, "model-file", "the model changed after it was hashed", "Leave it alone.")
        verdict, rounded = verdict_of([outcome]), tuple(round(each, 3) for each in samples)
        speeds = {"tokens_per_second": statistics.median(rounded), "samples": rounded, **more} if samples else {}
        row = Row(
            **work.model_dump(),
            **(speeds if verdict == "pass" else {}),
            varied=run.varied,
            verdict=verdict,
            detail=outcome.check.detail,
            failure=outcome.at("bench").failure,
            conditions=self._conditions(run, work),
            usage=usage,
            offload=run.offload,
            argv=run.argv,
            log=run.log.name,
        )
        self.attempt.note(bench=Bench(rows=(*rows_of(self.attempt), row)))
        self.attempt.checkpoint()
        return row

    def _conditions(self, run: TimedProcess, work: SpeedTest) -> dict[str, str]:
        binaries, settings = run.rig.binaries, run.recipe.run
        machine, model = self.attempt.record.host, self.model.identity
        core = {name: digest for name, digest in binaries.build.files.items() if _CORE.fullmatch(name)}
        hashes = json.dumps(core or binaries.build.files[SERVER if work.callers else BENCH], sort_keys=True)
        env = environment.for_record(run.rig.box.env, settings.env)
        hide = self.attempt.hidden
        conditions = {
            "commit": binaries.source.commit if binaries.source else "unknown",
            "build": hashlib.sha256(hashes.encode()).hexdigest(),
            "backend": run.offload.backend or "unknown",
            "build_backend": run.recipe.backend,
            "placement": run.offload.placement,
            "layers_placed": run.offload.layers.placed,
            "device_count": len(run.offload.devices),
            "hardware": " + ".join(each.description or each.name for each in run.offload.devices) or machine.cpu,
            "cpu": machine.cpu,
            "driver": ", ".join(sorted({gpu.driver for gpu in machine.gpus})) or None,
            "model": model.filename,
            "model_sha256": model.sha256,
            "model_bytes": model.bytes,
            "quantization": model.quantization,
            **work.model_dump(),
            **{name: _as_text(getattr(settings, name)) for name in SETTINGS},
            **run.found,
            "args": shlex.join(hide(list(settings.args), "args")) or None,
            **{f"env.{name}": value for name, value in hide(env, "env").items()},
            "not_applied": shlex.join(run.not_applied) or None,
        }
        return {name: str(value) for name, value in conditions.items() if value is not None}


def rows_of(attempt: Attempt) -> Sequence[Row]:
    return (attempt.record.bench or Bench()).rows


def without_secrets(attempt: Attempt, run: RunSettings) -> RunSettings:
    return RunSettings.model_validate(attempt.hidden(run.model_dump(mode="json")))


def _as_text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "default"
    return "default" if value is None else str(value).lower()
