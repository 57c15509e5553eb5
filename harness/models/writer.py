"""Write a GGUF of the harness's own."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from harness.system import files

Tensor = tuple[str, NDArray[Any], str]
"""The name, the data as it is stored, and the type."""


def write_gguf(path: Path, writer: gguf.GGUFWriter, tensors: Iterable[Tensor]) -> None:
    """Write the writer's metadata and the tensors. `path` appears only when it is complete."""
    for name, data, kind in tensors:
        writer.add_tensor(name, data.view(_CheckedArray), raw_dtype=gguf.GGMLQuantizationType[kind])
    with files.replacing(path) as scratch, closing(writer):
        writer.write_header_to_file(scratch)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


class _CheckedArray(np.ndarray[Any, Any]):
    """An array that Python writes. When NumPy's own write fails, as on a full disk, the error has no cause."""

    def tofile(self, file: Any, *_: object, **__: object) -> None:
        file.write(self.tobytes())
