"""Read a GGUF's tensors in pieces of a fixed size, so that memory does not grow with the model."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from harness.ggml_types import TENSOR_TYPES
from harness.models.gguf_file import Model
from harness.models.header import Tensor

PIECE_VALUES = 1 << 17
"""A multiple of every block size."""
# The types that the gguf package lacks. The first two have a scale, and then codes from each byte's lowest bits up.
_LEVELS = {"Q1_0": (-1, 1), "Q2_0": (-1, 0, 1, 2)}
_POSITIVE = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)] + [math.nan]
_E4M3 = np.array([*_POSITIVE, *(-each for each in _POSITIVE)], np.float32)


class Stored(NamedTuple):
    path: Path
    tensor: Tensor

    @property
    def values(self) -> int:
        return math.prod(self.tensor.shape)

    def pieces(self) -> Iterator[NDArray[np.uint8]]:
        """Yield the bytes of `PIECE_VALUES` values at a time. A mapped file would count as memory."""
        kind = TENSOR_TYPES.get(self.tensor.type)
        size = PIECE_VALUES // kind.block_values * kind.block_bytes if kind else PIECE_VALUES
        with self.path.open("rb") as file:
            file.seek(self.tensor.offset)
            for start in range(0, self.tensor.bytes, size):
                yield np.frombuffer(file.read(min(size, self.tensor.bytes - start)), np.uint8)

    def floats(self) -> Iterator[NDArray[np.float32]]:
        return (decode(piece, self.tensor.type) for piece in self.pieces())


def decode(data: NDArray[np.uint8], number: int) -> NDArray[np.float32]:
    """Return the values of whole blocks. Raises `NotImplementedError` or `ValueError` for an unknown type."""
    kind = TENSOR_TYPES.get(number)
    with np.errstate(all="ignore"):
        if kind and kind.name == "F8_E4M3":
            return _E4M3[data.ravel()]
        if not (kind and kind.name in _LEVELS):
            return gguf.dequantize(data.ravel(), gguf.GGMLQuantizationType(number))
        levels, blocks = np.array(_LEVELS[kind.name], np.float32), data.reshape(-1, kind.block_bytes)
        codes = blocks[:, 2:, None] >> np.arange(0, 8, len(levels) // 2) & len(levels) - 1
        values: NDArray[np.float32] = blocks[:, :2].copy().view("<f2") * levels[codes].reshape(len(blocks), -1)
        return values.ravel()


def tensors_of(model: Model) -> dict[str, Stored]:
    shards = zip(model.paths, model.headers, strict=True)
    return {tensor.name: Stored(path, tensor) for path, header in shards for tensor in header.tensors}
