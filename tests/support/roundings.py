"""The reference, rounded as the backends' sources round. These are imitations, and no measurement of hardware."""

import math

import gguf
import numpy as np

from harness.features.arithmetic.reference import Reference
from harness.ggml_types import TENSOR_TYPES

ROWS = 100
"""Sums in fp16 are slow to imitate, so only this many last tokens are judged."""
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def half(values):
    return values.astype(np.float16).astype(np.float32)


def with_bits(values, bits, cut=False):
    """Keep so many bits after the leading one."""
    fraction, power = np.frexp(values)
    return np.ldexp((np.trunc if cut else np.round)(fraction * 2 ** (bits + 1)), power - bits - 1)


def sums_in_fp16(inputs, weights, step=4):
    """Vulkan's scalar kernels round the sum after every four terms. Tensor cores round it less often."""
    inputs, weights = half(inputs), half(weights)
    result, total = half(inputs @ weights.T), 0
    for start in range(0, inputs.shape[1], step):
        total = half(total + inputs[-ROWS:, start : start + step] @ weights[:, start : start + step].T)
    result[-ROWS:] = total
    return result


def in_blocks(values, size, rounded):
    blocks = values.reshape(-1, size)
    return rounded(blocks, np.abs(blocks).max(axis=1, keepdims=True) + 1e-30).reshape(values.shape).astype(np.float32)


def to_8_bits(values, size):
    return in_blocks(values, size, lambda blocks, most: np.round(blocks / most * 127) * half(most / 127))


def fp16(inputs, weights, kind):
    """cuBLAS and rocBLAS with 16-bit sums, Vulkan's f16acc kernels, and ARM's vector arithmetic."""
    return sums_in_fp16(inputs, weights)


def tf32(inputs, weights, kind):
    """cuBLAS for F32, cutting and not rounding. For BF16 weights, it has inputs and results in BF16."""
    if kind.name == "BF16":
        return with_bits(with_bits(inputs, 7) @ weights.T, 7)
    return with_bits(inputs, 10, cut=True) @ with_bits(weights, 10, cut=True).T


def cpu_8_bits(inputs, weights, kind):
    """Q8_K has one scale for 256 activations, and Q8_0 one for 32."""
    rounded = half(inputs) if kind.block_values == 1 else to_8_bits(inputs, 256 if kind.block_values == 256 else 32)
    return rounded @ weights.T


def gpu_8_bits(inputs, weights, kind):
    """Q8_1 in CUDA, HIP, SYCL and Vulkan. A block's offset is multiplied with the sum of the unrounded activations."""
    if kind.block_values == 1:
        return half(inputs) @ weights.T
    rounded = to_8_bits(inputs, 64 if kind.name == "Q2_K" else 32)
    if kind.name not in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q4_K", "Q5_K", "IQ1_S"):
        return rounded @ weights.T
    lost, offsets = (inputs - rounded).reshape(len(inputs), -1, 32), weights.reshape(len(weights), -1, 32).min(axis=2)
    return rounded @ weights.T + lost.sum(axis=2) @ offsets.T


def blackwell(inputs, weights, kind):
    """The activations get the weights' own type."""

    def to_fp4(blocks, most):
        scale = 2 ** (np.round(np.log2(most)) - 2) if kind.name == "MXFP4" else with_bits(most / 6, 3)
        return np.sign(blocks) * scale * _FP4[np.searchsorted((_FP4[1:] + _FP4[:-1]) / 2, np.abs(blocks) / scale)]

    if kind.name in ("MXFP4", "NVFP4"):
        return in_blocks(inputs, 32 if kind.name == "MXFP4" else 16, to_fp4) @ weights.T
    return with_bits(inputs, 3) @ weights.T if kind.name == "F8_E4M3" else gpu_8_bits(inputs, weights, kind)


ROUNDINGS = (fp16, tf32, cpu_8_bits, gpu_8_bits, blackwell)


class Rounded(Reference):
    def __init__(self, model, rounding, cache_type):
        super().__init__(model)
        self.rounding, self.cache_type = rounding, gguf.GGMLQuantizationType[(cache_type or "f16").upper()]

    def product(self, inputs, weights, name):
        return self.rounding(inputs, weights, TENSOR_TYPES[self.tensors[f"{name}.weight"].tensor.type])

    def attend(self, queries, keys, values):
        """As flash attention with 16-bit sums, which is the coarsest."""
        kind = self.cache_type
        keys, values = (gguf.dequantize(gguf.quantize(each.copy(), kind), kind) for each in (keys, values))
        queries = half(queries) if kind.name == "F16" else to_8_bits(queries, 32)
        scores = np.where(np.tri(len(keys), dtype=bool), half(queries @ keys.T) / math.sqrt(keys.shape[1]), -np.inf)
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        return sums_in_fp16(powers, values.T, step=1) / powers.sum(axis=1, keepdims=True)
