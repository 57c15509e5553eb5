"""What a log says, before anything is concluded from it."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal, NamedTuple

from harness.parsers.failure_rule import Finding
from harness.parsers.lines import Line
from harness.parsers.wording import Program
from harness.schema.results import Failure

_BYTES = attrgetter("bytes")


@dataclass
class Buffer:
    """The sum of all buffers with one name."""

    line: Line
    bytes: float = 0
    rounding: float = 0
    """How far `bytes` can be off, because the log prints few digits."""


class Target(NamedTuple):
    """The device or buffer that something was sent to."""

    name: str
    line: Line


class Number(NamedTuple):
    value: int
    line: Line


class Described(NamedTuple):
    description: str
    line: Line
    is_cpu: bool = False
    """The driver itself says that the device is a CPU."""
    is_used: bool = False
    """llama.cpp chose the device for the model. A small model may still leave it without weights."""
    is_member: bool = False
    """The device is a part of Meta(), which stands for all devices of a tensor-parallel run."""


@dataclass
class Load:
    """One attempt to load a model."""

    start: Line | None = None
    path: str | None = None
    shape: dict[str, str] = field(default_factory=dict)
    """The model's n_vocab, n_embd, n_layer and arch, and the context's n_ctx, n_ubatch and flash_attn."""
    file_bytes: float | None = None
    assigned: dict[int, Target] = field(default_factory=dict)
    overridden: dict[str, Target] = field(default_factory=dict)
    unused: set[str] = field(default_factory=set)
    foreign_tensors: Line | None = None
    """Some tensors came from another file than the model's own."""
    claim: Number | None = None
    total: int | None = None
    output_claimed: bool = False
    weights: dict[str, Buffer] = field(default_factory=dict)
    last_weights_line: int = 0
    names_buffers: bool = False
    """Each buffer has a `buffer size` line, the KV cache's too. Not so in 2023, nor in Ollama's engine."""
    whole_layers: bool = False
    """The loader places whole layers, and cannot move single tensors."""
    kv_cache: dict[str, Buffer] = field(default_factory=dict)
    splits: Number | None = None
    """The graph's splits for one decoded token."""
    vocab_only: bool = False

    @property
    def is_real(self) -> bool:
        """Whether weights were loaded. A dry run for fitting logs a whole load, with empty buffers."""
        return any(map(_BYTES, self.weights.values()))


class Address(NamedTuple):
    """Where a server says that it listens. The host is as it was given to `--host`."""

    host: str
    port: int
    line: Line


class Timing(NamedTuple):
    """The figures of one `prompt eval time` or `eval time` line, or the length alone of a finished `input`."""

    phase: Literal["prompt", "eval", "input"]
    ms: float
    tokens: int


class EarlierLoads(NamedTuple):
    """The first lines of earlier servers whose load differs from the last load, by how each server ended."""

    running: Line | None = None
    """The server finished loading, and the log shows no end. The last load may be text that this server repeated."""
    unclear: Line | None = None
    """The server crashed or never finished loading, or the line that shows its end may be another server's."""
    shut_down: Line | None = None


class ServerFacts(NamedTuple):
    """What a foreign log says about the server that made the last load."""

    addresses: tuple[Address, ...] = ()
    shutdown: Line | None = None
    other_server: Line | None = None
    """The first line after the load that shows another server starting or listening."""
    timings: tuple[Timing, ...] = ()
    """The latest timing lines since the load, oldest first."""
    earlier: EarlierLoads = EarlierLoads()
    has_logged_start: bool = False
    """The lines that a new process prints first lie between the previous load and this one."""


@dataclass(frozen=True)
class LogFacts:
    """Everything that is read from one log."""

    load: Load
    """The load that counts."""
    devices: dict[str, Described]
    list_is_closed: bool
    """A known line follows the load's weight buffers. A blank line or `[...]` may stand for more buffers."""
    failure: Failure | None
    device_failures: dict[str, Failure]
    """The drivers that did not start, by backend. llama.cpp goes on without them."""
    no_gpu: Line | None
    ran: Line | None
    """A sign that a model was loaded, which even a quiet log gives."""
    timings: dict[str, float]
    server: ServerFacts = field(default_factory=ServerFacts)
    program: Program = "llama.cpp"
    warnings: tuple[Finding, ...] = ()
    """What shows that llama.cpp went on with something else than was asked for."""
    unknown_errors: tuple[Line, ...] = ()
    """Error lines that no rule knows. After a load, only llama.cpp's own that no sign of life follows."""
    failed_requests: tuple[Line, ...] = ()
    """The first lines that show a failed decode or an HTTP 5xx under this load, also in an earlier start with it."""
    failed_tries: tuple[Failure, ...] = ()
    """How the latest earlier starts failed. Only a crash with the load that counts is a `failure` too."""
    pinned_buffers: tuple[str, ...] = ()
    """Host buffers that carry a backend's name, such as ROCm_Host."""
    draft: "LogFacts | None" = None
    projector: tuple[Target, ...] = ()
    adapters: dict[str, list[Target]] = field(default_factory=dict)
