"""What stages conclude: failures, checks, and the lines that show them."""

from typing import Literal

from pydantic import Field

from harness.errors import Reason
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
