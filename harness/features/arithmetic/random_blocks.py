"""Random matrices in any of ggml's weight types. Random bytes are a valid block once its scales are set."""

import math

import gguf
import numpy as np
from numpy.typing import NDArray

from harness.ggml_types import TENSOR_TYPES

# These types have a second factor after the scale. At this multiple of the scale, the weights' mean is zero.
_MINIMUM = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}
_SMALLEST_NORMAL = 2.0**-14


def random_matrix(kind: str, rows: int, columns: int, size: float, random: np.random.Generator) -> NDArray[np.uint8]:
    """Return each row's bytes. The weights' spread is `size`, or more where a scale would otherwise be subnormal."""
    stored = gguf.GGMLQuantizationType[kind]
    values, block_bytes = gguf.GGML_QUANT_SIZES[stored]
    if values == 1:
        return gguf.quantize(random.normal(0, size, (rows, columns)).astype(np.float32), stored).view(np.uint8)
    blocks = random.integers(0, 256, (rows * columns // values, block_bytes), np.uint8)
    if kind == "Q8_0":
        blocks[blocks == 0x80] = 0  # no quantizer writes -128, and kernels that negate a weight rely on that
    sample = _with_scales(kind, blocks[:64].copy(), np.ones(len(blocks[:64])))
    scale = max(size / float(gguf.dequantize(sample, stored).std()), _SMALLEST_NORMAL * math.sqrt(2))
    return _with_scales(kind, blocks, scale * 2 ** random.uniform(-0.5, 0.5, len(blocks))).reshape(rows, -1)


def _with_scales(kind: str, blocks: NDArray[np.uint8], scales: NDArray[np.float64]) -> NDArray[np.uint8]:
    if kind == "MXFP4":  # a power of two
        blocks[:, 0] = 127 + np.round(np.log2(scales))
    elif kind == "IQ1_M":  # in the high four bits of its last four 16-bit words
        bits = scales.astype("<f2").view("<u2")[:, None] >> np.arange(0, 16, 4)
        blocks[:, 49::2] = blocks[:, 49::2] & 0x0F | (bits & 0x0F) << 4
    else:
        factors = np.outer(scales, [1, _MINIMUM[kind]] if kind in _MINIMUM else [1]).astype("<f2").view(np.uint8)
        start = TENSOR_TYPES[gguf.GGMLQuantizationType[kind]].scales[0]
        blocks[:, start : start + factors.shape[1]] = factors
    return blocks
