"""What `self-test` reports."""

from typing import Literal

from harness.schema.base import Frozen
from harness.schema.results import Check, Verdict

Result = Literal["as expected", "wrong", "inconclusive", "does not apply", "not run"]


class Trial(Frozen):
    """The recipe as it is, or one control."""

    name: str
    expected: str
    result: Result
    detail: str
    record: str | None = None


class Distance(Frozen):
    """The part of one case of the arithmetic witness that came closest to its limit."""

    case: str
    part: str
    error: float | None
    """The normalised mean squared error against the CPU. Null for logits that are not finite, or are all equal."""
    tolerance: float
    is_within: bool
    """The mean of few tokens scatters, so it may be somewhat above the tolerance."""


class SelfTest(Frozen):
    recipe: str
    verdict: Verdict
    exit_code: int
    trials: tuple[Trial, ...]
    witnesses: tuple[Check, ...]
    distances: tuple[Distance, ...]
    archive: str | None = None
