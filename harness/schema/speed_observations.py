"""What the speed steps store for the `bench`, `compare`, `tune` and `bisect` checks."""

from typing import Literal

from harness.backends import BackendName
from harness.schema.base import Frozen
from harness.schema.observation import Observation
from harness.schema.recipe import Expectations
from harness.schema.results import Failure
from harness.schema.server_observations import FailedRequest
from harness.schema.speed import SpeedTest


class TimedRequest(Frozen):
    """Seconds on one clock."""

    sent: float
    first_token: float
    done: float


class RowObservation(Observation):
    """What was observed for one row. The rows of one server share a log."""

    log: str
    test: SpeedTest
    repetitions: int
    expect: Expectations
    """The row's own, since a sweep can change the placement."""
    backend: BackendName
    vouched_splits: int = 0
    """Those of the run whose operations were confirmed, which may be in another record."""
    rounds: tuple[tuple[TimedRequest, ...], ...] = ()
    failed_request: FailedRequest | None = None
    not_started: Failure | None = None


class Measured(Frozen):
    """Written after the last row."""

    rows: int
    beside: tuple[str, ...] = ()
    """The processes that measured the loss of quality."""


class SearchEnding(Frozen):
    """How the search of `tune` ended."""

    ending: Literal["winner", "no winner", "no time"]


class Commits(Frozen):
    """The commits that `bisect` searches, from the good end to the bad one."""

    commits: tuple[str, ...]
