"""Full, partial or none: from buffer sizes, held against the model's tensors or, lacking those, the log alone."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations_with_replacement

from harness.ggml_types import TENSOR_TYPES
from harness.parsers import device_names
from harness.parsers.lines import Line
from harness.parsers.log_facts import Load, LogFacts
from harness.schema.model import ENCODERS
from harness.schema.observation import TensorTable
from harness.schema.results import Placement

# llama.cpp keeps these on the host whatever is asked: LLM_TENSOR_LAYER_INPUT in src/llama-arch.cpp.
INPUT = re.compile(
    r"(token_embd|position_embd|token_types|value_embd|per_layer_token_embd|mask_embd|masked_embd_\w+)(\.\w+)*"
)
BLOCK = re.compile(r"(?:^|\.)blk\.(\d{1,9})\.")
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
_LARGE_INPUTS = re.compile(r"gemma3n|gemma4|qwen4|deepseek41")
_ALIGNMENT = 256
# Vulkan's pinned buffer aligns each tensor to the driver's minMemoryMapAlignment, a page in Mesa, and adds 32 bytes.
_PINNED_BY_VULKAN, _PAGE, _TAIL = "Vulkan_Host", 4096, 32


@dataclass(frozen=True)
class Conclusion:
    placement: Placement
    placed: int | None
    summary: str
    lines: tuple[Line, ...] = ()


@dataclass(frozen=True)
class _Side:
    """The weight buffers of the host, or of all devices."""

    bytes: float
    rounding: float
    names: tuple[str, ...]

    def padding(self, tensors: int) -> int:
        """Return by how much host buffers with this many tensors can be larger than the tensors."""
        return _PAGE * tensors + _TAIL if _PINNED_BY_VULKAN in self.names else _ALIGNMENT * tensors


def _side(load: Load, host: bool) -> _Side:
    chosen = {name: each for name, each in load.weights.items() if device_names.is_host(name) == host}
    return _Side(sum(b.bytes for b in chosen.values()), sum(b.rounding for b in chosen.values()), tuple(chosen))


def _mib(size: float) -> str:
    return f"{size / 2**20:,.2f} MiB"


def layer_of(tensor: str, output_layer: int) -> int:
    if block := BLOCK.search(tensor):
        return int(block[1])
    # The rest, such as rope_freqs and Gemma's per-layer projection, are made with the first block.
    return output_layer if tensor.startswith(("output", "cls")) else 0


def _layers_on_devices(load: Load, total: int) -> set[int]:
    if load.assigned:
        return {layer for layer, target in load.assigned.items() if not device_names.is_host(target.name)}
    return set(range(total)[max(total - load.claim.value, 0) :]) if load.claim else set()


def _has_normal_splits(load: Load) -> bool:
    """With all weights on devices, a token's work starts on the host and visits each device once."""
    holders = {name for buffer in _side(load, host=False).names for name in device_names.devices_of(buffer, {})}
    return load.splits is not None and load.splits.value <= 1 + len(holders)


def _overrides_to_host(load: Load) -> dict[str, Line]:
    return {name: target.line for name, target in load.overridden.items() if device_names.is_host(target.name)}


def _partial(placed: Iterable[int], total: int, overridden: Mapping[str, Line]) -> Conclusion:
    layers = set(placed)
    if overridden:
        name, line = next(iter(overridden.items()))
        text = f"{len(overridden)} tensors are overridden to the host, such as {name}"
        return Conclusion("partial", len(layers), text, (line,))
    if layers == {total - 1}:
        return Conclusion("partial", 1, "only the output layer moved to a device; every block is on the host")
    return Conclusion("partial", len(layers), f"{len(layers)} of {total} layers are on a device")


def against_table(load: Load, table: TensorTable) -> Conclusion:
    """Work out where each tensor was sent, then see whether the buffers have the sizes that follow."""
    total = load.total or table.blocks + 1
    offloaded = _layers_on_devices(load, total)
    sizes = {name: size for name, size in table.sizes.items() if name not in load.unused}

    def on_device(name: str, layer: int | None) -> bool:
        return not device_names.is_host(load.overridden[name].name) if name in load.overridden else layer in offloaded

    layers = {name: None if INPUT.fullmatch(name) else layer_of(name, total - 1) for name in sizes}
    sent = {name for name, layer in layers.items() if on_device(name, layer)}
    left = {name: layer for name, layer in layers.items() if layer is not None and name not in sent}
    device_share = sum(sizes[name] for name in sent)
    host_share = sum(sizes.values()) - device_share
    moved = any(layers[name] is not None for name in sent)
    is_encoder = load.shape.get("arch") in ENCODERS  # it gives no logits, and so has no output matrix
    tied_bytes = 0 if OUTPUT in table.sizes or is_encoder else sizes.get(EMBEDDING, 0)
    # With tied embeddings the output layer is a second copy of the input's tensor.
    if tied_bytes and on_device(EMBEDDING, total - 1):
        device_share += 0 if EMBEDDING in sent else tied_bytes
        moved = True
    elif tied_bytes:
        left[EMBEDDING] = total - 1

    host, device = _side(load, host=True), _side(load, host=False)
    host_fits = host.bytes <= host_share + host.rounding + host.padding(len(sizes) - len(sent))
    # A tensor-parallel buffer's size is not the sum over its devices.
    parallel = any(map(device_names.is_parallel, device.names))
    missing = 0 if parallel and host_fits else device_share - device.bytes - device.rounding
    if missing > 0:
        return _short_of_table(device, device_share, explained=not host_fits or missing <= tied_bytes)
    if not moved:
        return Conclusion("none", 0, "only input tensors are on a device")
    if left:
        overridden = {name: line for name, line in _overrides_to_host(load).items() if name in left}
        return _partial(offloaded - set(left.values()), total, overridden)
    if host_fits or (_has_normal_splits(load) and any(map(device_names.is_mapped, host.names))):
        return Conclusion("full", total, "every tensor but the inputs is on a device")
    return Conclusion("unknown", None, f"the host holds {_mib(host.bytes)}, and the inputs are only {_mib(host_share)}")


def _short_of_table(device: _Side, wanted: int, explained: bool) -> Conclusion:
    text = f"the devices hold {_mib(device.bytes)} of the {_mib(wanted)} that were sent to them"
    if explained:
        return Conclusion("partial", None, f"{text}; the rest is on the host")
    return Conclusion("unknown", None, f"{text}, and the host does not hold the rest")


def from_log_alone(facts: LogFacts) -> Conclusion:
    load = facts.load
    claimed, total = load.claim.value if load.claim else None, load.total
    overridden = {name: line for name, line in _overrides_to_host(load).items() if not INPUT.fullmatch(name)}
    if overridden and total:
        left = {layer_of(name, total - 1) for name in overridden}
        return _partial(_layers_on_devices(load, min(total, 10_000)) - left, total, overridden)
    if "Metal" in load.weights and "ggml_metal_add_buffer" in load.weights["Metal"].line.text:
        return Conclusion("full", total, "Metal holds the whole file, as in 2023 it took all layers or none")
    if claimed is not None and total is None:
        return _of_early_2023(load, claimed)
    if claimed is not None and total is not None and claimed < total:
        return _of_partial_claim(load, claimed, total)
    if _is_cut_short(facts):
        return Conclusion("unknown", None, "the log ends inside the list of weight buffers")
    return _of_full_claim(load)


def _of_early_2023(load: Load, claimed: int) -> Conclusion:
    if "n_layer" not in load.shape:
        return Conclusion("unknown", None, "the log does not say how many layers the model has")
    if claimed >= int(load.shape["n_layer"]) and load.output_claimed:
        return Conclusion("full", claimed, "every block and the output layer are on a device")
    return Conclusion("partial", claimed, f"{claimed} of {load.shape['n_layer']} blocks are on a device, and no more")


def _of_partial_claim(load: Load, claimed: int, total: int) -> Conclusion:
    # Older commits leave the output layer on the host, which takes one more split.
    plain = load.whole_layers or (load.splits and load.splits.value <= 2 + len(_side(load, host=False).names))
    output_alone = claimed == 1 and not load.whole_layers and load.splits and _has_normal_splits(load)
    if output_alone:
        return _partial({total - 1}, total, {})
    text = f"{'' if plain else 'at most '}{claimed} of {total} layers are on a device"
    return Conclusion("partial", claimed if plain else None, text)


def _is_cut_short(facts: LogFacts) -> bool:
    load = facts.load
    if load.splits or facts.list_is_closed:
        return False
    listed = sum(buffer.bytes + buffer.rounding for buffer in load.weights.values())
    return not _side(load, host=True).names or listed < 0.99 * (load.file_bytes or 0)


def _of_full_claim(load: Load) -> Conclusion:
    """No share of bytes tells full from partial: a small model's embeddings can be half of it."""
    host, device = _side(load, host=True), _side(load, host=False)
    split_lines = (load.splits.line,) if load.splits else ()
    tied_override = _overrides_to_host(load).get(EMBEDDING)
    kv_on_host = any(map(device_names.is_host, load.kv_cache))
    # Leading blocks on the host take no further split. Without the claim, only their KV cache shows them.
    if _has_normal_splits(load) and (load.claim or (load.kv_cache and not kv_on_host)):
        return Conclusion("full", load.total, "a token's work leaves the devices only for the input", split_lines)
    if load.claim is None:
        return Conclusion("unknown", None, "the log lacks the start of the load")
    splits_tell = load.splits and not kv_on_host
    too_large = _largest_embedding(load) < host.bytes - host.rounding
    # Forks keep the old loader's name, and can move single tensors. In 2023 the host's share included scratch memory.
    moves_tensors = splits_tell or (too_large and load.names_buffers and not _has_large_inputs(load))
    whole_layers = load.whole_layers and not moves_tensors
    if whole_layers and (host.bytes <= device.bytes or _has_large_inputs(load)):
        return Conclusion("full", load.total, "every layer is on a device, and this loader moves only whole layers")
    if _is_embedding(load, host) and not tied_override:
        return Conclusion("full", load.total, "the host holds just the size of the input embeddings")
    if _is_embedding_and_output(load, host) and not _has_large_inputs(load):
        return Conclusion("partial", None, "the host holds the size of the input embeddings and the output layer")
    if _has_large_inputs(load):
        beyond_inputs = _each_block_visits_host(load) and host.bytes > device.bytes
    else:
        beyond_inputs = too_large or bool(splits_tell and host.bytes > device.bytes / 2)
    if beyond_inputs:
        splits = f", and each token takes {load.splits.value} splits" if load.splits else ""
        return Conclusion("partial", None, f"the host holds {_mib(host.bytes)} of weights{splits}", split_lines)
    if splits_tell and _embedding_values(load) and not _has_large_inputs(load):
        return Conclusion("partial", None, "the host holds more than the input embeddings", split_lines)
    return Conclusion("unknown", None, f"nothing shows whether the host's {_mib(host.bytes)} are only input tensors")


def _each_block_visits_host(load: Load) -> bool:
    """And not for its KV cache."""
    kv_on_devices = bool(load.kv_cache) and not any(map(device_names.is_host, load.kv_cache))
    return kv_on_devices and bool(load.splits and load.total and load.splits.value >= load.total - 1)


def may_hide_host_operations(load: Load) -> bool:
    """Every block is split, although its weights and its KV cache are on devices."""
    return _each_block_visits_host(load) and not _has_normal_splits(load)


def may_hide_host_kv_cache(load: Load) -> bool:
    """The KV cache's line is cut off. A model that has none shows that by its few splits."""
    return load.names_buffers and not load.kv_cache and not _has_normal_splits(load)


def _embedding_values(load: Load) -> int:
    return int(load.shape.get("n_vocab", 0)) * int(load.shape.get("n_embd", 0))


def _largest_embedding(load: Load) -> float:
    return 4 * _embedding_values(load) or float("inf")


def _has_large_inputs(load: Load) -> bool:
    return bool(_LARGE_INPUTS.match(load.shape.get("arch", "")))


def _embedding_sizes(load: Load) -> set[float]:
    values = _embedding_values(load)
    return {values / kind.block_values * kind.block_bytes for kind in TENSOR_TYPES.values() if values}


def _is_embedding(load: Load, host: _Side) -> bool:
    return any(abs(size - host.bytes) <= host.rounding + host.padding(1) for size in _embedding_sizes(load))


def _is_embedding_and_output(load: Load, host: _Side) -> bool:
    """The output layer has the shape of the embeddings, and may have another type. Its norm is small."""
    norm = 4 * int(load.shape.get("n_embd", 0))
    pairs = combinations_with_replacement(_embedding_sizes(load), 2)
    return any(abs(one + other - host.bytes) <= host.rounding + host.padding(3) + norm for one, other in pairs)
