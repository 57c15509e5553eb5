"""Write a GGUF of the harness's own."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from harness.ggml_types import TENSOR_TYPES, TYPE_NUMBERS
from harness.system import files

Tensor = tuple[str, NDArray[Any], str]
"""The name, the data as it is stored, and the type."""


def writer_with(architecture: str, metadata: Mapping[str, object]) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        else:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    return writer


def write_gguf(path: Path, writer: gguf.GGUFWriter, tensors: Iterable[Tensor]) -> None:
    """Write the writer's metadata and the tensors. `path` appears only when it is complete."""
    for name, data, kind in tensors:
        # Given the shape and signed bytes, the gguf package writes a type that it does not know.
        number, stored = TYPE_NUMBERS[kind], np.ascontiguousarray(data).view(np.int8).view(_CheckedArray)
        columns = stored.shape[-1] // TENSOR_TYPES[number].block_bytes * TENSOR_TYPES[number].block_values
        writer.add_tensor(name, stored, (*data.shape[:-1], columns), cast("gguf.GGMLQuantizationType", number))
    with files.replacing(path) as scratch, closing(writer):
        writer.write_header_to_file(scratch)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


class _CheckedArray(np.ndarray[Any, Any]):
    """An array that Python writes. When NumPy's own write fails, as on a full disk, the error has no cause."""

    def tofile(self, file: Any, *_: object, **__: object) -> None:
        file.write(self.tobytes())
