"""Where the projector, the draft model and the adapters ran. Each is held to the model's own expectations."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from harness.checks.evidence import Process
from harness.checks.operations import judge_traced_operations
from harness.checks.outcome import Outcome, failed, failed_with, passed, undecided, worst
from harness.checks.placement.check import offload_of
from harness.checks.placement.expectations import judge_expectations
from harness.checks.placement.from_log import offload_from_log
from harness.checks.placement.from_trace import offload_from_trace
from harness.parsers import device_names
from harness.parsers.log_facts import LogFacts, Target
from harness.parsers.trace import TracedModel
from harness.schema.model import ExtraModel, Role
from harness.schema.recipe import Expectations
from harness.schema.results import Device, Offload, Placement

NAME = "extra_models"

_ADVICE = {
    "projector": "Drop --no-mmproj-offload, and check -mmdev. If the backend lacks one of its operations, try a newer "
    "llama.cpp. Or expect `partial`.",
    "draft": "Check -ngld and -devd. Or expect `partial`.",
    "adapter": "An adapter lies with the tensors that it changes. Check that the backend supports its type.",
}


class Loaded(NamedTuple):
    role: Role
    path: str | None
    """None where a log does not tell."""
    offload: Offload
    traced: TracedModel | None = None

    def is_of(self, extra: ExtraModel) -> bool:
        return self.role == extra.role and self.path in (None, extra.identity.path, extra.real_path)


def loaded_beside(process: Process) -> list[Loaded]:
    """Return what the trace shows or, without one, the log. Of several loads of a file, the last is the one in use."""
    if not process.traced:
        return [] if process.observation.imitates_log else list(_logged(process.log))
    main, software = process.traced, {each.name for each in offload_of(process).devices if each.software}
    found = []
    for each in {each.path: each for each in process.beside if each.graphs or each.path != main.path}.values():
        offload = offload_from_trace(each)
        devices = tuple(d.model_copy(update={"software": d.software or d.name in software}) for d in offload.devices)
        found.append(Loaded(_role_of(each), each.path, offload.model_copy(update={"devices": devices}), each))
    return found


def _role_of(model: TracedModel) -> Role:
    names = (name for each in model.weights for name, _ in each.facts.tensors)
    return (
        "adapter"
        if model.is_adapter
        else "projector"
        if any(n.startswith(("v.", "a.", "mm.")) for n in names)
        else "draft"
    )


def _logged(facts: LogFacts) -> Iterator[Loaded]:
    if facts.projector:
        yield Loaded("projector", None, _in_buffers(facts.projector, facts))
    if facts.draft:
        yield Loaded("draft", facts.draft.load.path, offload_from_log(facts.draft))
    yield from (Loaded("adapter", path, _in_buffers(buffers, facts)) for path, buffers in facts.adapters.items())


def _in_buffers(buffers: Sequence[Target], facts: LogFacts) -> Offload:
    names = [each.name for each in buffers if not device_names.is_host(each.name)]
    known = {each.name: each for each in offload_from_log(facts).devices}
    held = dict.fromkeys(name for buffer in names for name in device_names.devices_of(buffer, facts.devices))
    devices = [known.get(name) or Device(name=name, description=None, software=False, weight_bytes=0) for name in held]
    placement: Placement = (
        "unknown" if not buffers else "none" if not names else "full" if len(names) == len(buffers) else "partial"
    )
    return Offload(
        placement=placement,
        backend="+".join(sorted({device_names.backend_of(each.name, each.description) or "" for each in devices}))
        or "cpu",
        summary=f"the log puts it on {' and '.join(dict.fromkeys(each.name for each in buffers)) or 'no buffer'}",
        devices=tuple(each.model_copy(update={"weight_bytes": 0}) for each in devices),
        evidence=tuple(each.line.cite() for each in buffers),
    )


def judge_extras(
    process: Process, named: Sequence[ExtraModel], expect: Expectations, backend: str | None
) -> Outcome | None:
    """Return None if nothing is named, and nothing was loaded."""
    loaded = loaded_beside(process)
    outcomes = [_judge_load(each, process, named, expect, backend) for each in loaded]
    for extra in named:
        what = f"the {extra.role} {extra.identity.filename}"
        if extra.role == "control vector":  # llama.cpp logs no success, so its shape was checked beforehand
            outcomes.append(passed(NAME, f"{what} at scale {extra.scale:g}"))
        elif not any(each.is_of(extra) for each in loaded):
            summary, hint = f"{what} was not loaded", "Check the arguments for one that replaces it or turns it off."
            outcomes.append(
                failed(NAME, "model-file", summary, hint)
                if process.traced
                else undecided(NAME, f"the log does not show {what}")
            )
    return worst(outcomes) or (passed(NAME, "; ".join(each.check.detail for each in outcomes)) if outcomes else None)


def _judge_load(
    loaded: Loaded, process: Process, named: Sequence[ExtraModel], expect: Expectations, backend: str | None
) -> Outcome:
    outcome = _judge_place(loaded, expect, backend)
    if outcome.check.status != "pass" or not loaded.traced:
        return outcome
    if loaded.traced.graphs:
        ran = judge_traced_operations(process._replace(traced=loaded.traced), _own(expect))
        return (
            _about(loaded, failed_with(NAME, ran.failure))
            if ran and ran.failure and loaded.role != "adapter"
            else outcome
        )
    # A projector is idle until it gets an image, and an adapter at the scale 0.
    if loaded.role == "projector" or not any(loaded.is_of(each) and each.scale != 0 for each in named):
        return passed(NAME, f"{outcome.check.detail}; it was loaded, and not used")
    hint = "A draft model needs a --spec-type that fits it, and an adapter must not have --lora-init-without-apply."
    return _about(loaded, failed(NAME, "usage", "it was loaded, and never used", hint))


def _own(expect: Expectations) -> Expectations:
    """The counts of layers and devices are the main model's, and with `partial` any placement will do."""
    offload = None if expect.offload == "partial" else expect.offload
    return expect.model_copy(update={"offload": offload, "min_layers": None, "min_devices": None})


def _judge_place(loaded: Loaded, expect: Expectations, backend: str | None) -> Outcome:
    own, is_on_a_device = _own(expect), bool(loaded.offload.devices)
    own = own if is_on_a_device else own.model_copy(update={"device": None})
    return _about(
        loaded, judge_expectations(loaded.offload, own, backend if is_on_a_device else None, _ADVICE[loaded.role])
    )


def _about(loaded: Loaded, outcome: Outcome) -> Outcome:
    return outcome.about(f"the {loaded.role} {PurePosixPath(loaded.path or '').name}".strip()).named(NAME)


def with_offloads(named: Sequence[ExtraModel], process: Process | None) -> tuple[ExtraModel, ...]:
    loaded = loaded_beside(process) if process else []
    return tuple(
        extra.model_copy(update={"offload": next((each.offload for each in loaded if each.is_of(extra)), None)})
        for extra in named
    )
