"""Compare a GGUF with the 16-bit conversion of its original weights: its settings, and each tensor's values."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from harness.ggml_types import TENSOR_TYPES
from harness.models.gguf_file import Model
from harness.models.header import Array, Value
from harness.models.tensor_data import Stored, tensors_of
from harness.schema.model import Comparison, TensorError
from harness.system.progress import Advance

_BLOCK, _STRETCH = 32, 8192
_SMALLEST = 1e-4
"""Below this size, a block's 16-bit scale loses its precision."""
_LARGEST_ERROR = 1e6
_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
# What llama.cpp assumes where one side lacks a key. Other such keys came with a later converter, and have a fallback.
_DEFAULTS: dict[str, Value] = {
    "rope.freq_base": 10000.0,
    "rope.scaling.type": "none",
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scale_linear": 0.0,
    "attention.scale": 0.0,
    "attention.clamp_kqv": 0.0,
    "attention.max_alibi_bias": 0.0,
    "logit_scale": 0.0,
    "residual_scale": 0.0,
    "embedding_scale": 0.0,
    "pooling_type": 0,
}
# People change the first to suit their use, and it changes no result. The others do not describe the computation.
_IMMATERIAL = re.compile(r"context_length|vocab_size|classifier\..*|nextn_predict_layers")


def compare_weights(model: Model, reference: Model, advance: Advance) -> Comparison:
    ours, theirs = tensors_of(model), tensors_of(reference)
    if model.identity.architecture != reference.identity.architecture:
        found, wanted = model.identity.architecture, reference.identity.architecture
        return Comparison(differences=(f"its architecture is {found}, not {wanted}",))
    spare = _spare_blocks(model, reference)
    theirs = {name: each for name, each in theirs.items() if not name.startswith(spare)}
    _untie(ours, theirs)
    unknown = [name for name in ours if name not in theirs]
    # Where each side has tensors that the other lacks, a converter may have fused or split them.
    missing, differences = (
        [name for name in theirs if name not in ours],
        list(_other_settings(model, reference, len(spare))),
    )
    differences += [] if unknown else [f"it lacks {name}" for name in missing]
    errors, not_compared = [], [*unknown, *(missing if unknown else ())]
    for done, name in enumerate(name for name in ours if name in theirs):
        advance(done, len(ours))
        if (shape := _squeezed(ours[name])) != _squeezed(theirs[name]):
            differences.append(f"{name} has the shape {shape}, not {_squeezed(theirs[name])}")
        elif error := _error_of(name, ours[name], theirs[name]):
            errors.append(error)
        else:
            not_compared.append(name)
    has_imatrix = any(key.startswith("quantize.imatrix.") for key in model.headers[0].metadata)
    one_sided = sorted(
        key for key in _settings(model).keys() ^ _settings(reference).keys() if not _IMMATERIAL.fullmatch(key)
    )
    return Comparison(
        errors=tuple(errors),
        has_imatrix=has_imatrix,
        differences=tuple(differences),
        not_compared=tuple(not_compared),
        one_sided=tuple(one_sided),
    )


def _spare_blocks(model: Model, reference: Model) -> tuple[str, ...]:
    """Return the prefixes of the reference's blocks for multi-token prediction, if the model was made without them."""
    kind, own, other = model.identity.architecture, model.headers[0], reference.headers[0]
    blocks, total = own.number(f"{kind}.block_count") or 0, other.number(f"{kind}.block_count") or 0
    is_left_out = total - blocks == other.number(f"{kind}.nextn_predict_layers")
    return tuple(f"blk.{number}." for number in range(blocks, total)) if is_left_out else ()


def _untie(ours: dict[str, Stored], theirs: dict[str, Stored]) -> None:
    """A model without an output layer uses its embeddings for one."""
    for one, other in ((ours, theirs), (theirs, ours)):
        if _OUTPUT in other and _EMBEDDING in one:
            one.setdefault(_OUTPUT, one[_EMBEDDING])


def _squeezed(stored: Stored) -> tuple[int, ...]:
    return tuple(size for size in stored.tensor.shape if size != 1)


def _other_settings(model: Model, reference: Model, spare_blocks: int) -> Iterator[str]:
    ours, theirs = _settings(model), _settings(reference)
    for key in sorted(ours.keys() & theirs.keys()):
        found, wanted = ours[key], theirs[key]
        if spare_blocks and (key == "block_count" or isinstance(found, Array)):
            continue
        if not (_IMMATERIAL.fullmatch(key) or _is_same(found, wanted)):
            yield (
                f"{key} differs"
                if Array in (type(found), type(wanted))
                else f"{key} is {found!r:.40}, not {wanted!r:.40}"
            )


def _settings(model: Model) -> Mapping[str, Value]:
    prefix = f"{model.identity.architecture}."
    metadata = model.headers[0].metadata
    return _DEFAULTS | {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _is_same(found: Value, wanted: Value) -> bool:
    if isinstance(found, float) and isinstance(wanted, float):
        return math.isclose(found, wanted, rel_tol=1e-4)
    return found == wanted


def _error_of(name: str, ours: Stored, theirs: Stored) -> TensorError | None:
    """Return None for a type that cannot be decoded, unless both sides have the same bytes."""
    kind = known.name if (known := TENSOR_TYPES.get(ours.tensor.type)) else f"type {ours.tensor.type}"
    if ours.tensor.type == theirs.tensor.type and all(map(np.array_equal, ours.pieces(), theirs.pieces())):
        return TensorError(name=name, type=kind, mean=0, worst=0, worst_at=0)
    try:
        errors, sizes = np.hstack(list(map(_stretches, ours.floats(), theirs.floats())))
    except (NotImplementedError, ValueError):
        return None
    # A stretch that is far smaller than the rest of its tensor changes nothing, however wrong it is.
    shares = np.nan_to_num(errors / (sizes + sizes.mean() / 100), nan=_LARGEST_ERROR, posinf=_LARGEST_ERROR)
    mean = np.nan_to_num(errors.sum() / sizes.sum(), nan=_LARGEST_ERROR, posinf=_LARGEST_ERROR)
    at = ours.tensor.offset + int(shares.argmax()) * _STRETCH * ours.tensor.bytes // ours.values
    return TensorError(name=name, type=kind, mean=float(f"{mean:.3g}"), worst=float(f"{shares.max():.3g}"), worst_at=at)


def _stretches(found: NDArray[np.float32], wanted: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return each stretch's squared error, and its size. Every type's step follows the largest value of a block."""
    padding = (0, -len(wanted) % _STRETCH)
    found, wanted = (np.pad(each, padding) if padding[1] else each for each in (found, wanted))
    with np.errstate(all="ignore"):
        errors = np.square(found - wanted).reshape(-1, _STRETCH).sum(axis=1, dtype=np.float64)
        largest = np.maximum.reduceat(np.abs(wanted), np.arange(0, len(wanted), _BLOCK)).astype(np.float64)
        sizes = _BLOCK * np.square(np.maximum(largest, _SMALLEST)).reshape(len(errors), -1).sum(axis=1)
    # No type rounds a whole stretch to zero, although that is within the error of the smallest types.
    is_lost = ~found.reshape(-1, _STRETCH).any(axis=1) & (errors > sizes / 100)
    return np.array([np.where(is_lost, sizes, errors), sizes])
