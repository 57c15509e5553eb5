"""Where the model ran, by the buffer that the tracer saw each tensor in."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from harness.checks.placement.buffer_sizes import BLOCK, EMBEDDING, INPUT, OUTPUT, layer_of
from harness.checks.placement.from_log import side_of
from harness.parsers import device_names
from harness.parsers.log_facts import LogFacts
from harness.parsers.trace import Graph, TracedModel, Weights
from harness.schema.results import Device, Layers, Offload, Placement

_NAMED = 3


def offload_from_trace(model: TracedModel, total: int | None = None) -> Offload:
    """Return what the trace says, without any guard. `total` is the number of layers, if it is known otherwise."""
    weights = _without_wholes(model.weights)
    host = [each for each in weights if device_names.is_host(each.facts.weights)]
    held = [each for each in weights if not device_names.is_host(each.facts.weights)]
    moved, left = _sides(model, host, held)
    last = max((int(block[1]) for name in (*moved, *left) if (block := BLOCK.search(name))), default=-1)
    total = total or last + 2
    placed = len({layer_of(name, total - 1) for name in moved} - {layer_of(name, total - 1) for name in left})
    devices = _devices(held) if moved else ()
    placement: Placement = "none" if not moved else "partial" if left else "full"
    if doubt := _doubt(model, devices, moved, placement):
        return Offload(summary=doubt, source="trace")
    operations = host_operations(typical_graph(model.graphs))
    summaries = {
        "none": "only input tensors are on a device" if held else "every weight is on the host",
        "partial": f"{placed} of {total} layers are on a device; {describe_host(left, operations)}",
        "full": "every tensor but the inputs is on a device",
    }
    backends = sorted({device_names.backend_of(each.name, each.description) or "" for each in devices})
    return Offload(
        placement=placement,
        backend="+".join(backends) or "cpu",
        summary=summaries[placement],
        layers=Layers(placed=total if placement == "full" else placed, total=total),
        devices=devices,
        host_bytes=sum(each.facts.bytes for each in host) or None,
        kv_cache=side_of(name for graph in model.graphs for name in graph.facts.kv_cache),
        source="trace",
        host_tensors=tuple(left) if placement == "partial" else (),
        host_operations=operations if moved else {},
        evidence=tuple(each.line.cite() for each in weights[:40]),
    )


def _without_wholes(weights: Sequence[Weights]) -> list[Weights]:
    """A tensor-parallel buffer is listed whole, and again as each device's slices if the tracer could see those."""
    has_slices = any(each.facts.slice for each in weights)
    return [each for each in weights if not (has_slices and device_names.is_parallel(each.facts.weights))]


def _names(weights: Iterable[Weights]) -> list[str]:
    return list(dict.fromkeys(name for each in weights for name, _ in each.facts.tensors))


def _sides(model: TracedModel, host: Sequence[Weights], held: Sequence[Weights]) -> tuple[list[str], list[str]]:
    """Return the tensors on devices and those on the host, without the inputs. A tied output layer is no input."""
    on_host, on_devices = _names(host), _names(held)
    moved, left = ([name for name in names if not INPUT.fullmatch(name)] for names in (on_devices, on_host))
    if OUTPUT not in (*on_host, *on_devices):
        nodes = (node for graph in model.graphs for node in graph.nodes)
        if EMBEDDING in on_devices:
            moved.append(OUTPUT)
        elif any(node.is_product and EMBEDDING in node.weight.split("#") for node in nodes):
            left.append(f"{OUTPUT} (tied to {EMBEDDING})")
    return moved, left


def _doubt(model: TracedModel, devices: Sequence[Device], moved: Sequence[str], placement: Placement) -> str | None:
    for device in devices:
        if not device_names.backend_of(device.name, device.description):
            return device_names.why_unknown(device.name)
    if placement == "full" and OUTPUT not in moved and EMBEDDING in _names(model.weights) and not model.graphs:
        return "nothing was computed, so it is not known whether the host's embeddings are the output layer too"
    return None


def _devices(held: Iterable[Weights]) -> tuple[Device, ...]:
    sizes: Counter[str] = Counter()
    descriptions = {}
    for each, _ in held:
        behind = device_names.devices_of(each.weights, {})
        for name in behind:
            sizes[name] += round(each.bytes / len(behind))
            descriptions[name] = each.description
    return tuple(
        Device(
            name=name,
            description=descriptions[name] or None,
            software=device_names.is_software(name, descriptions[name]),
            weight_bytes=size,
        )
        for name, size in sorted(sizes.items())
    )


def typical_graph(graphs: Sequence[Graph]) -> Graph | None:
    """Return the last graph that decoded a token. A model that decodes none, such as a projector, has only prompts."""
    return next((graph for graph in reversed(graphs) if graph.facts.graph == "decode"), graphs[-1] if graphs else None)


def host_operations(graph: Graph | None) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for node in graph.nodes if graph else ():
        counts[node.operation] += node.count * node.on_host
    return dict((+counts).most_common())


def describe_host(tensors: Sequence[str], operations: dict[str, int]) -> str:
    more = f" and {len(tensors) - _NAMED} more" if len(tensors) > _NAMED else ""
    ran = [f"{count} {name}" for name, count in sorted(operations.items(), key=lambda each: "MUL_MAT" not in each[0])]
    work = f", and runs {', '.join(ran[:_NAMED])}{' and more' if len(ran) > _NAMED else ''}" if ran else ""
    return f"the host holds {', '.join(tensors[:_NAMED])}{more}{work}"


def differences(model: TracedModel, traced: Offload, facts: LogFacts, logged: Offload) -> Iterator[str]:
    """Yield each fact that both the trace and the log state, and state differently."""
    placements, (on_host, logged_on_host) = (traced.placement, logged.placement), (traced.host_bytes, logged.host_bytes)
    # A tensor of a few bytes is lost in the log's rounding.
    is_rounded_away = placements == ("partial", "full") and abs((on_host or 0) - (logged_on_host or 0)) < 0.01 * 2**20
    if "unknown" not in placements and len(set(placements)) > 1 and not is_rounded_away:
        yield f"the trace shows placement {traced.placement}, and the log {logged.placement}"
    if "unknown" not in (traced.kv_cache, logged.kv_cache) and traced.kv_cache != logged.kv_cache:
        yield f"the trace shows the KV cache as {traced.kv_cache}, and the log as {logged.kv_cache}"
    described = {device.name: device.description for device in logged.devices}
    for device in traced.devices:
        if (other := described.get(device.name)) and device.description and other.strip() != device.description.strip():
            yield f"the trace shows {device.name} as {device.description}, and the log as {other}"
    if facts.load.is_real:
        yield from _other_buffers(model, facts)


def _other_buffers(model: TracedModel, facts: LogFacts) -> Iterator[str]:
    """A buffer is larger than its tensors, by padding or by being mapped. It is never smaller, nor without any."""
    sizes: Counter[str] = Counter()
    for each, _ in model.weights:
        sizes[each.weights] += 0 if each.slice else each.bytes
    for name in sorted({*(+sizes), *facts.load.weights}):
        buffer = facts.load.weights.get(name)
        logged, rounding = (buffer.bytes, buffer.rounding) if buffer else (0, 0)
        # The size that is logged for a tensor-parallel buffer is that of one device.
        if device_names.is_host(name) or device_names.is_parallel(name):
            continue
        if sizes[name] > logged + rounding or (logged and not sizes[name]):
            yield f"the trace shows {sizes[name]:,} bytes of weights in {name}, and the log {logged:,.0f}"
