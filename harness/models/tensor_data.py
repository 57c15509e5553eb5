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
        """Raises `NotImplementedError` or `ValueError` for a type that the gguf package cannot decode."""
        kind = gguf.GGMLQuantizationType(self.tensor.type)
        for piece in self.pieces():
            with np.errstate(all="ignore"):
                yield gguf.dequantize(piece, kind)


def tensors_of(model: Model) -> dict[str, Stored]:
    shards = zip(model.paths, model.headers, strict=True)
    return {tensor.name: Stored(path, tensor) for path, header in shards for tensor in header.tensors}
