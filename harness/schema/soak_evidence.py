"""What a soak stores for its checks."""

from pydantic import FiniteFloat

from harness.schema.base import Frozen
from harness.schema.server import Continuation
from harness.schema.soak import Soak

Answer = Continuation | tuple[FiniteFloat, ...]
"""Tokens with their probabilities, or else an embedding or a reranker's scores."""


class Stall(Frozen):
    """Something that the soak gave up waiting for."""

    seconds: float
    slot: int | None = None
    """The slot that stayed busy. Null if requests got no answer."""
    tokens: int | None = None
    """What that slot has generated, if it goes on beyond what its request asked for."""
    slots_answer: bool | None = None
    """Whether /slots still answered. Null if the server has none."""


class Soaked(Frozen):
    measured: Soak
    known: dict[str, Answer] = {}
    """By a request's name, its first answer, which it got alone."""
    latest: dict[str, Answer] = {}
    """Its last answer among other callers, or the first that differed."""
    compared: int = 0
    stall: Stall | None = None
    sees_slots: bool = False
    left_out: tuple[str, ...] = ()
    """The requests that the server's settings do not allow."""
    cores: int = 1
    device_gaps: tuple[str, ...] = ()
    """Why the driver's figure for the process is missing, or may be incomplete."""
