"""Turn a timed process into a row of the record, with its conditions."""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.checks.placement.check import expectations_of
from harness.features.speed.checks.rows import judge_row, row_name
from harness.observers.resource_usage import Monitor
from harness.processes.context import Context
from harness.schema.build import APP, BENCH, SERVER
from harness.schema.observation import Observation
from harness.schema.results import Offload
from harness.schema.settings import SETTINGS, RunSettings
from harness.schema.speed import Row, RowObservation, SpeedTest, Usage
from harness.system import environment

_CORE = re.compile(r"lib(llama|ggml[\w-]*)\.(so|dylib)")


@dataclass(frozen=True)
class TimedProcess:
    """One process and its conditions, which are filled in as they become known."""

    context: Context
    varied: dict[str, str]
    repetitions: int
    vouched_splits: int
    name: str
    argv: tuple[str, ...] = ()
    applied: RunSettings | None = None
    """The settings that the program could be given, if those are not all of the recipe's."""
    not_applied: Sequence[str] = ()
    found: Mapping[str, object] = field(default_factory=dict)
    """The conditions that only the program could tell."""

    def observed(self, test: SpeedTest, seen: Observation, **more: Any) -> RowObservation:
        recipe = self.context.recipe
        asked = {"expect": expectations_of(recipe), "backend": recipe.backend, "vouched_splits": self.vouched_splits}
        row = {"log": f"{self.name}.log", "test": test, "repetitions": self.repetitions}
        return RowObservation.model_validate({**dict(seen), **row, **asked, **more})

    def monitor(self) -> Monitor:
        return Monitor(self.context.box.env, on_gpu=self.context.recipe.has_devices)


def make_row(run: TimedProcess, test: SpeedTest, usage: Usage, seen: Observation, **more: Any) -> Row:
    """Store the observation of the next row, and return that row. The caller records it before making another."""
    context, number = run.context, next_number(run.context)
    context.folder.write(row_name(number), run.observed(test, seen, **more))
    judged = judge_row(context.folder, number)
    conditions = _conditions(run, test, judged["offload"])
    return Row(**judged, varied=run.varied, conditions=conditions, usage=usage, argv=run.argv)


def without_secrets(context: Context, run: RunSettings) -> RunSettings:
    return RunSettings.model_validate(context.folder.hidden(run.model_dump(mode="json")))


def next_number(context: Context) -> int:
    bench = context.folder.record.bench
    return len(bench.rows) + 1 if bench else 1


def _conditions(run: TimedProcess, test: SpeedTest, offload: Offload) -> dict[str, str]:
    context = run.context
    binaries, settings = context.binaries, run.applied or context.recipe.run
    machine, model = context.folder.record.host, context.model.identity
    files = binaries.build.files
    core = {name: digest for name, digest in files.items() if _CORE.fullmatch(name)}
    hashes = json.dumps(core or files.get(SERVER if test.callers else BENCH) or files[APP], sort_keys=True)
    env = environment.for_record(context.box.env, settings.env)
    hide = context.folder.hidden
    conditions = {
        "commit": binaries.source.commit if binaries.source else "unknown",
        "build": hashlib.sha256(hashes.encode()).hexdigest(),
        "backend": offload.backend or "unknown",
        "build_backend": context.recipe.backend,
        "placement": offload.placement,
        "layers_placed": offload.layers.placed,
        "device_count": len(offload.devices),
        "hardware": " + ".join(each.description or each.name for each in offload.devices) or machine.cpu,
        "cpu": machine.cpu,
        "driver": ", ".join(machine.drivers) or None,
        "model": model.filename,
        "model_sha256": model.sha256,
        "model_bytes": model.bytes,
        "quantization": model.quantization,
        **test.model_dump(),
        **{name: _as_text(getattr(settings, name)) for name in SETTINGS},
        **run.found,
        "args": shlex.join(hide(list(settings.args), "args")) or None,
        **{f"env.{name}": value for name, value in hide(env, "env").items()},
        "not_applied": shlex.join(run.not_applied) or None,
    }
    return {name: str(value) for name, value in conditions.items() if value is not None}


def _as_text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "default"
    return "default" if value is None else str(value).lower()
