"""Look for NaN, infinity and long runs of zeroes in a GGUF. Nothing is decoded, so this is fast."""

import numpy as np
from numpy.typing import NDArray

from harness.features.originals.checks.weights import HAS_A_ROW_FOR_EACH_TOKEN
from harness.ggml_types import TENSOR_TYPES, TensorType
from harness.models.gguf_file import Model
from harness.models.tensor_data import Stored, tensors_of
from harness.schema.model import FileWeights, ZeroRun
from harness.system.progress import Advance

LONG_RUN = 256 << 10

_PAGE = 4096
_HALF = 0x7C00
# The width of each type that is one float, and the bits that are all set in NaN and infinity.
_FLOATS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", _HALF), "BF16": ("<u2", 0x7F80), "F8_E4M3": ("u1", 0x7F)}


def scan_weights(model: Model, advance: Advance) -> FileWeights:
    tensors, not_finite, runs = tensors_of(model), [], []
    trailing = 0
    for done, (name, stored) in enumerate(tensors.items()):
        advance(done, len(tensors))
        # A hole in the file does not end where a tensor does.
        is_finite, zeroes, trailing = _scan(stored, trailing)
        trailing = 0 if HAS_A_ROW_FOR_EACH_TOKEN.search(name) else trailing
        not_finite += [] if is_finite else [name]
        runs += [ZeroRun(tensor=name, bytes=zeroes)] if zeroes >= LONG_RUN else []
    return FileWeights(
        filename=model.identity.filename, tensors=len(tensors), not_finite=tuple(not_finite), zero_runs=tuple(runs)
    )


def _scan(stored: Stored, current: int) -> tuple[bool, int, int]:
    """Return whether every value is finite, and the bytes in the longest run of zeroes and in the last."""
    kind, is_finite, longest = TENSOR_TYPES.get(stored.tensor.type), True, 0
    for piece in stored.pieces():
        is_finite = is_finite and not (kind and _has_no_number(piece, kind))
        starts = np.arange(0, len(piece), _PAGE)
        filled = starts[np.maximum.reduceat(piece, starts) != 0]
        gaps = np.diff([-_PAGE - current, *filled, len(piece)]) - _PAGE
        longest, current = max(longest, int(gaps.max())), max(int(gaps[-1]), 0)
    return is_finite, longest, current


def _has_no_number(piece: NDArray[np.uint8], kind: TensorType) -> bool:
    if kind.name in _FLOATS:
        width, bits = _FLOATS[kind.name]
        return bool((piece.view(width) & bits == bits).any())
    blocks = piece.reshape(-1, kind.block_bytes)
    if kind.name == "MXFP4":
        return bool((blocks[:, 0] == 0xFF).any())
    if kind.name == "IQ1_M":  # its scale is in the high four bits of its last four 16-bit words
        return bool(((blocks[:, 55] & 0x70 == 0x70) & (blocks[:, 53] & 0xC0 == 0xC0)).any())
    return any((blocks[:, start + 1] & _HALF >> 8 == _HALF >> 8).any() for start in kind.scales)
