"""The lines that the tracer writes. Each is known by its first key."""

from typing import Literal

from pydantic import NonNegativeInt

from harness.schema.base import Frozen


class OpenedFile(Frozen):
    path: str
    """As the program gave it. Empty for a model that was read from memory."""
    inode: int
    bytes: int
    modified: int
    """In nanoseconds."""


class LoadLine(Frozen):
    load: str
    """The id of this load of a model."""
    files: tuple[OpenedFile, ...]
    cwd: str


class WeightsLine(Frozen):
    weights: str
    """The name of the buffers that hold them."""
    bytes: NonNegativeInt
    model: str
    slice: bool
    """These are one device's slices of the tensors in a tensor-parallel buffer."""
    device: str
    description: str
    tensors: tuple[tuple[str, NonNegativeInt], ...]


class GraphLine(Frozen):
    graph: Literal["prompt", "decode"]
    tokens: int
    kv_cache: tuple[str, ...]
    models: tuple[str, ...]
    groups: NonNegativeInt
    """How many operation lines follow."""


class OperationLine(Frozen):
    """The nodes of a graph that differ only in their layer's number. The names are those of the first."""

    operation: str
    backend: str
    count: NonNegativeInt
    node: str
    weight: str


class UnusableLine(Frozen):
    unusable: str
    path: str
