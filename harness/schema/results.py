"""What stages conclude: failures, checks, where the weights were, and the lines that show them."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from harness.schema.base import Frozen

Verdict = Literal["pass", "fail", "inconclusive"]
Placement = Literal["full", "partial", "none", "unknown"]
Stage = Literal["model", "source", "build", "run", "canary", "witness", "server", "bench", "compare"]
_OfTheSetup = Literal["source", "build-environment", "runtime-environment", "usage"]
_OfTheModel = Literal["model-file", "model-compatibility"]
_OfTheRun = Literal["allocation", "device", "placement", "output", "performance", "timeout", "crash"]
FailureClass = Literal[_OfTheSetup, _OfTheModel, _OfTheRun]
Status = Literal["pass", "fail", "inconclusive", "confirmed", "contradicted", "unavailable"]
"""The last three are a witness's."""


class Reason(StrEnum):
    """A cause that code acts on. Messages are for people, and no code searches them."""

    DISK_FULL = "disk-full"
    KILLED = "killed"
    NODE_LOST = "node-lost"
    PREEMPTED = "preempted"
    NEWER_FORMAT = "newer-format"
    UNKNOWN_BUILD_ERROR = "unknown-build-error"
    BROKEN_COMPILER = "broken-compiler"
    NO_DRIVER_LIBRARY = "no-driver-library"
    ILLEGAL_INSTRUCTION = "illegal-instruction"
    NO_ARCHITECTURE = "no-architecture"


HOST_FAULTS = frozenset({Reason.DISK_FULL, Reason.KILLED, Reason.NODE_LOST, Reason.PREEMPTED})
"""Causes that lie with the machine, and say nothing about a commit."""


class Citation(Frozen):
    """One line of one log."""

    file: str
    line: int
    text: str


class Failure(Frozen):
    """Why a run failed, and what to try next."""

    class_: FailureClass = Field(validation_alias="class", serialization_alias="class")
    stage: Stage
    summary: str
    hint: str
    evidence: tuple[Citation, ...] = ()
    reason: Reason | None = None
    """Set for the few causes that other commands act on."""


class Check(Frozen):
    """One question that was asked of a run, with its answer."""

    name: str
    status: Status
    detail: str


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


class Explanation(Frozen):
    """What `explain` returns."""

    offload: Offload
    failure: Failure | None
    verdict: Verdict = Field(exclude=True)
    doubt: str | None = Field(default=None, exclude=True)
    """Why the verdict is inconclusive."""
    failed_tries: tuple[Failure, ...] = ()
    """For a pass, the latest of the earlier starts that failed with other settings."""
    models: dict[str, "Explanation"] = {}
    """For a router's log, each model's own. The other fields are then those of the model that did worst."""
