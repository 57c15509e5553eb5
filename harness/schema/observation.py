"""What steps store beside the logs for the checks to read: the `*.observed.json` files."""

from typing import Literal

from harness.schema.base import Frozen
from harness.schema.build import CLI
from harness.schema.workload import Answers


class DriverReading(Frozen):
    """What the GPU drivers report for a process that has its model loaded."""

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
    """What the model's header says that llama.cpp has to place."""

    blocks: int
    sizes: dict[str, int]
    has_kv_cache: bool = True


class Observation(Frozen):
    """What was observed of one process that loads a model. NAME.observed.json belongs to NAME.log."""

    program: str = CLI
    log_format: Literal["text", "json", "foreign"]
    """`foreign` is a log that the harness did not capture, in any format."""
    status: int | None = None
    """The exit status, or minus the signal. Null if the process still ran, or the harness had to stop it."""
    stopped_because: str | None = None
    reply: str = ""
    thinking: str = ""
    answers: Answers = Answers()
    request_error: str | None = None
    """What a server answered in place of a reply."""
    loaded: dict[str, str] | None = None
    """The hash of each llama.cpp file in the process, by path, taken while the model was loaded."""
    load_errors: dict[str, str] = {}
    """The loader's error for each library of the recipe's backend that does not load."""
    driver: DriverReading | None = None
    memory_bytes: int = 0
    """The host's free memory at the start."""
    model_path: str | None = None
    """The file that the log must show being loaded. Null if any file is accepted."""
    model_unchanged: bool = True
    table: TensorTable | None = None
    imitates_log: bool = False
    """The model holds text that could pass for lines of this log."""
    traced: bool = False
    """NAME.trace.jsonl shows the model's load."""
    can_preload: bool = False
    """There is no trace, although the tracer did get between the program's libraries."""
    why_untraced: str | None = None
    """Null for a process that was traced, or was not meant to be."""
    lacks_trace: bool = False
    """The tracer does work with this program, so there should be a trace."""
    listed_devices: dict[str, str] | None = None
    """What --list-devices printed. Only asked when no weights reached the recipe's backend."""
    skipped_devices: dict[str, str] = {}
    """Devices that llama.cpp uses only when they are named."""


class LoadedFiles(Frozen):
    """The llama.cpp files in a server that someone else started. Null if its process cannot be examined."""

    loaded: dict[str, str] | None


class TokenComparison(Frozen):
    """Token ids by text: the original tokenizer's, and llama.cpp's. Older records end at the first difference."""

    original: dict[str, list[int]]
    found: dict[str, list[int]]


class Distances(Frozen):
    """How far the device's logits are from the CPU's, by phase. Null stands for logits that are not all finite."""

    tokens: int
    phases: dict[str, float | None]


class BackendOps(Frozen):
    """The exit status of each test-backend-ops process, by its log's name. Null if it ran out of time."""

    statuses: dict[str, int | None]
