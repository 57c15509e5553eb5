"""What steps store beside the logs for the checks to read: the `*.observed.json` files."""

from typing import Literal

from harness.schema.base import Frozen


class DriverReading(Frozen):
    """Taken while llama-cli waits with the model loaded."""

    nodes: tuple[str, ...] | None = None
    """The device nodes that it has open, apart from terminals and the like. Null if the system does not tell."""
    nvidia_bytes: int | None = None
    """From NVML, over all GPUs."""
    drm_bytes: dict[str, int] = {}
    """From DRM's fdinfo, by memory region."""
    gpus: int | None = None
    """How many GPUs those figures are from."""
    gaps: tuple[str, ...] = ()
    """Why some of its GPU memory may be missing from these figures."""


class TensorTable(Frozen):
    blocks: int
    sizes: dict[str, int]


class Observation(Frozen):
    log_format: Literal["text", "json"]
    status: int | None
    """The exit status, or minus the signal. Null if the harness had to stop the run."""
    stopped_because: str | None = None
    reply: str
    thinking: str
    loaded: dict[str, str] | None
    """The hash of each llama.cpp file in the process, by path, taken while the model was loaded."""
    driver: DriverReading | None = None
    memory_bytes: int
    """What the host had free at the start."""
    model_path: str
    model_unchanged: bool
    table: TensorTable
    imitates_log: bool
    """The model holds text that could pass for lines of this log."""
    listed_devices: dict[str, str] | None = None
    """What --list-devices printed. Only asked when no weights reached a device."""
    skipped_devices: dict[str, str] = {}
    """Devices that llama.cpp uses only when they are named."""
