"""Where the model ran. `offloaded N/M layers` is a claim; buffers are evidence."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from harness.checks.placement import buffer_sizes
from harness.checks.placement.buffer_sizes import Conclusion
from harness.parsers import device_names
from harness.parsers.lines import Line
from harness.parsers.log_facts import LogFacts
from harness.schema.observation import TensorTable
from harness.schema.results import Device, Layers, Offload

_HOST_FIRST = re.compile("mem required|system memory used")


def offload_from_log(facts: LogFacts, table: TensorTable | None = None) -> Offload:
    """Return what the log says, without any guard. Use `check_placement` for a placement that can be trusted."""
    load, holders = facts.load, _holders(facts)
    conclusion = _conclude(facts, table, holders)
    placed_on = holders if conclusion.placement != "none" else ()
    described = [facts.devices[each.name].line for each in holders if each.name in facts.devices]
    buffers = [buffer.line for buffer in (*load.weights.values(), *load.kv_cache.values())]
    claim = [load.claim.line] if load.claim else []
    return Offload(
        placement=conclusion.placement,
        backend="cpu" if conclusion.placement == "none" else _backend(holders, facts),
        summary=conclusion.summary,
        layers=Layers(
            claimed=load.claim.value if load.claim else None,
            placed=conclusion.placed,
            total=load.total or (table.blocks + 1 if table else None),
        ),
        devices=placed_on,
        host_bytes=round(sum(b.bytes for name, b in load.weights.items() if device_names.is_host(name))) or None,
        kv_cache=side_of(load.kv_cache),
        evidence=tuple(line.cite() for line in sorted({*described, *claim, *buffers[:40], *conclusion.lines})),
    )


def _backend(holders: Iterable[Device], facts: LogFacts) -> str | None:
    """A tensor-parallel buffer has no backend in its name, but the pinned host buffers beside it have."""
    names = {device_names.backend_of(each.name, each.description) for each in holders}
    if names == {None} and any(map(device_names.is_parallel, facts.load.weights)):
        names = {device_names.backend_of(name, None) for name in facts.pinned_buffers}
    return None if None in names else "+".join(sorted(filter(None, names))) or None


def _conclude(facts: LogFacts, table: TensorTable | None, holders: Iterable[Device]) -> Conclusion:
    load = facts.load
    if (running := facts.server.earlier.running) and not facts.server.has_logged_start:
        summary = (
            f"the server from line {running.number} did not end, and no new process began the different load after it, "
            "which may be text from a prompt"
        )
        return Conclusion("unknown", None, summary, (running,))
    if not load.is_real:
        return _without_buffers(facts)
    for device in holders:
        if not device_names.backend_of(device.name, device.description):
            return Conclusion("unknown", None, device_names.why_unknown(device.name))
    if not holders:
        return _without_device_buffers(facts)
    return buffer_sizes.against_table(load, table) if table else buffer_sizes.from_log_alone(facts)


def _without_buffers(facts: LogFacts) -> Conclusion:
    no_gpu = facts.device_failures or facts.no_gpu
    if no_gpu and facts.ran and all(map(device_names.is_host, facts.devices)):
        lines: tuple[Line, ...] = (*filter(None, [facts.no_gpu]), facts.ran)
        return Conclusion("none", 0, "the model ran, and llama.cpp had no GPU", lines)
    claim = facts.load.claim
    if claim and claim.value == 0:
        return Conclusion("none", 0, "no layer was sent to a device")
    return Conclusion("unknown", None, "the log shows no buffers with weights")


def _without_device_buffers(facts: LogFacts) -> Conclusion:
    load = facts.load
    claimed = load.claim.value if load.claim else 0
    cut_after = claimed and not facts.list_is_closed
    cut_before = not load.claim and not all(map(device_names.is_host, load.kv_cache))
    # In 2023 the host's share came first, then the claim, then the devices' share.
    host_first = any(_HOST_FIRST.search(buffer.line.text) for buffer in load.weights.values())
    cut_between = host_first and (claimed or (not load.claim and not all(map(device_names.is_host, facts.devices))))
    if cut_after or cut_before or cut_between:
        return Conclusion("unknown", None, "the log has only a part of the list of weight buffers")
    if claimed:
        return Conclusion("none", 0, f"llama.cpp claims {claimed} layers on a GPU, but every weight is on the host")
    return Conclusion("none", 0, "every weight is on the host")


def _holders(facts: LogFacts) -> tuple[Device, ...]:
    load = facts.load
    # In 2023 a build with a GPU reported its scratch buffer as used VRAM, even with no layers on it.
    if load.whole_layers and load.claim and load.claim.value == 0:
        return ()
    held: Counter[str] = Counter()
    for name, buffer in load.weights.items():
        behind = [] if device_names.is_host(name) or not load.is_real else device_names.devices_of(name, facts.devices)
        for device in behind:
            held[device] += round(buffer.bytes / len(behind))
    return tuple(_device(name, size, facts) for name, size in sorted(held.items()))


def _device(name: str, size: int, facts: LogFacts) -> Device:
    # A buffer split by rows, in older commits, carries the backend's name and no number.
    described = facts.devices.get(name) or facts.devices.get(f"{name}0")
    if described is None or not described.description:
        return Device(name=name, description=None, software=False, weight_bytes=size)
    description = described.description.encode(errors="replace").decode()
    software = described.is_cpu or device_names.is_software(name, description)
    return Device(name=name, description=description, software=software, weight_bytes=size)


def side_of(buffers: Iterable[str]) -> Literal["device", "host", "mixed", "unknown"]:
    sides = {device_names.is_host(name) for name in buffers}
    if len(sides) != 1:
        return "mixed" if sides else "unknown"
    return "host" if True in sides else "device"
