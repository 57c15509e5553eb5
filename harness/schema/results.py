"""What stages conclude: failures, checks, and the lines that show them."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from harness.schema.base import Frozen

Verdict = Literal["pass", "fail", "inconclusive"]
Stage = Literal["model", "source", "build", "run", "canary", "witness", "server", "bench"]
FailureClass = Literal[
    "source",
    "build-environment",
    "runtime-environment",
    "usage",
    "model-file",
    "model-compatibility",
    "allocation",
    "device",
    "placement",
    "output",
    "performance",
    "timeout",
    "crash",
]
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
