"""What steps store beside the logs for the checks to read: the `*.observed.json` files, and the tracer's lines."""

from typing import Literal

from pydantic import NonNegativeInt

from harness.schema.base import Frozen
from harness.schema.build import CLI
from harness.schema.model import Answers, ModelIdentity
from harness.schema.recipe import Expectations

StoppedBy = Literal["user", "enforce"]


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

    @property
    def device_bytes(self) -> int | None:
        return (self.nvidia_bytes or 0) + sum(self.drm_bytes.values()) or None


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


class Errors(Frozen):
    """Normalised mean squared errors. Null stands for logits that are not all finite, or are all equal."""

    scenario: str
    part: str
    """A weight type or `attention` in a generated model, and `logits` in the user's."""
    rows: int
    mean: float | None
    worst: float | None


class Divergence(Frozen):
    tensor: str
    operation: str
    """With the types and shapes of its inputs and its result."""
    error: float | None


class ComparedCase(Frozen):
    """Its process is arithmetic-NAME-SIDE. Against the CPU, arithmetic-NAME-cpu is the other."""

    name: str
    side: Literal["device", "cpu"] = "device"
    against: Literal["reference", "cpu"] = "cpu"
    method: Literal["probe", "server", "binding"] | None = "probe"
    """Null if these binaries offer no way to get logits on this host."""
    variant: str | None = None
    """The variant of the CPU backend that was asked for."""
    library: str | None = None
    """The file that the process had its CPU backend from."""
    is_emulated: bool = False
    is_architecture: bool = False
    cache_type: str | None = None
    gap: str | None = None
    """Why there are no errors."""
    errors: tuple[Errors, ...] = ()
    on_host: tuple[str, ...] = ()
    """The parts that the device's process computed on the host."""
    left_out: tuple[str, ...] = ()
    """What these binaries could not run, or a software device is too slow to compile."""
    rounding_types: tuple[str, ...] = ()
    """The model's weight types for whose products some devices round the activations coarsely."""
    has_experts: bool = False
    divergence: Divergence | None = None


class ComparedLogits(Frozen):
    cases: tuple[ComparedCase, ...]
    not_reached: tuple[str, ...] = ()
    """The architectures for which no time was left, or the variants after one that failed."""


# The lines that the tracer writes. Each is known by its first key.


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


class ExaminedLoad(Frozen):
    """What was observed of the process that loaded a model, and of the model's files."""

    identity: ModelIdentity | None = None
    error: str | None = None
    """Why there is no identity."""
    loaded: dict[str, str] | None = None
    unloaded_backends: tuple[str, ...] = ()
    """The backends' libraries that lie beside the loaded ones, and are not in the process."""
    driver: DriverReading | None = None


class WatchObservation(Frozen):
    """watch.observed.json, which belongs to watch.trace.jsonl."""

    command: str
    """The name of the program."""
    expect: Expectations
    backend: str | None
    status: int
    crash: int | None = None
    """The signal with which any of its processes that had loaded a model crashed."""
    lost: str | None = None
    """What became of a process that had loaded a model, if it may have ended before its work did."""
    stopped_by: StoppedBy | None
    gap: str | None
    """Why the trace may lack something that the program did."""
    loads: dict[str, ExaminedLoad]
    """By the trace's id of the load."""
