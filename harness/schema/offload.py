"""Where a model's weights were: the `offload` part of a record."""

from typing import Literal

from harness.schema.base import Frozen
from harness.schema.results import Citation

Placement = Literal["full", "partial", "none", "unknown"]


class Layers(Frozen):
    claimed: int | None = None
    """What the log says."""
    placed: int | None = None
    """Layers with every tensor on a device, as far as the evidence shows. The output layer counts as one."""
    total: int | None = None


class Device(Frozen):
    name: str
    description: str | None
    software: bool
    """It computes on the CPU."""
    weight_bytes: int


class Offload(Frozen):
    placement: Placement = "unknown"
    backend: str | None = None
    """The backend that holds the weights: cpu for none, and null if no buffer names it. Several are joined with `+`."""
    summary: str = "the model was not run"
    layers: Layers = Layers()
    devices: tuple[Device, ...] = ()
    """The devices that hold weights."""
    host_bytes: int | None = None
    """The weights on the host, inputs included."""
    kv_cache: Literal["device", "host", "mixed", "unknown"] = "unknown"
    source: Literal["trace", "log"] = "log"
    """The evidence that gives this placement."""
    host_tensors: tuple[str, ...] = ()
    """The tensors that a partial offload leaves on the host, without the inputs. Only a trace shows them."""
    host_operations: dict[str, int] = {}
    """How often the host ran each operation for one token, if any weights are on a device. Only a trace shows them."""
    evidence: tuple[Citation, ...] = ()
