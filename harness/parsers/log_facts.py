"""What a log says, before anything is concluded from it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from harness.parsers.lines import Line
from harness.schema.results import Failure


@dataclass
class Buffer:
    """All of one name's buffers, added up."""

    line: Line
    bytes: float = 0
    rounding: float = 0
    """How far `bytes` can be off, for the log prints few digits."""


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


@dataclass
class Load:
    """One attempt to load a model."""

    start: Line | None = None
    path: str | None = None
    shape: dict[str, str] = field(default_factory=dict)
    """n_vocab, n_embd, n_layer and arch."""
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
    """This loader is one that cannot move single tensors."""
    kv_cache: dict[str, Buffer] = field(default_factory=dict)
    splits: Number | None = None
    """The graph's splits for one decoded token."""
    vocab_only: bool = False

    @property
    def is_real(self) -> bool:
        """A dry run for fitting logs a whole load, with empty buffers."""
        return any(buffer.bytes for buffer in self.weights.values())


@dataclass(frozen=True)
class LogFacts:
    load: Load
    """The load that counts."""
    devices: dict[str, Described]
    list_is_closed: bool
    """A line that we know follows the load's weight buffers. A blank one or `[...]` may stand for more of them."""
    failure: Failure | None
    device_failure: Failure | None
    """A driver that did not start. llama.cpp goes on without it."""
    no_gpu: Line | None
    ran: Line | None
    """A sign that a model was loaded, which even a quiet log gives."""
    timings: dict[str, float]
