"""The `bench`, `tuning`, `comparison` and `bisection` parts of a record, and what the steps store for their checks."""

from typing import Literal

from harness.backends import BackendName
from harness.schema import upgrade
from harness.schema.base import Frozen
from harness.schema.observation import Observation
from harness.schema.recipe import Expectations, Part
from harness.schema.results import Failure, Offload, Verdict
from harness.schema.server import FailedRequest
from harness.schema.settings import Phase


class SpeedTest(Frozen):
    test: Phase
    tokens: int
    """The tokens that are timed. For a server, those of each reply."""
    depth: int
    """The tokens in the context before them. For a server, each prompt's."""
    callers: int | None = None

    @property
    def label(self) -> str:
        if self.callers:
            return f"{self.callers} caller{'s' * (self.callers > 1)}"
        return f"{self.test} {self.tokens}{f' at {self.depth}' if self.depth else ''}"


class Usage(Frozen):
    other_load: float | None = None
    """The cores that other processes kept busy meanwhile."""
    peak_memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    gpu_utilisation: int | None = None
    """The highest percentage that was seen."""


class Percentiles(Frozen):
    p50: float
    p90: float
    p99: float
    samples: tuple[float, ...]


class Loss(Frozen):
    """Against the model that was quantized, as llama-perplexity gives it."""

    kl_divergence: float
    standard_error: float
    same_top_token: float


class Row(SpeedTest):
    varied: dict[str, str]
    """What sets it apart from the other rows of its test."""
    verdict: Verdict
    detail: str
    failure: Failure | None = None
    tokens_per_second: float | None = None
    """The median of the samples. Null, and there are no samples, unless the verdict is pass."""
    samples: tuple[float, ...] = ()
    first_token_ms: Percentiles | None = None
    latency_ms: Percentiles | None = None
    loss: Loss | None = None
    conditions: dict[str, str]
    usage: Usage
    offload: Offload
    argv: tuple[str, ...]
    log: str

    @property
    def title(self) -> str:
        return ", ".join([self.label, *(f"{name}={value}" for name, value in self.varied.items())])


class Bench(Frozen):
    rows: tuple[Row, ...] = ()


Change = Literal["faster", "slower", "no change", "inconclusive"]
Question = str
"""`build`, `placement`, `output`, `score`, a part of `compare`, or the name of one of its changes."""
Answer = Literal["good", "bad", "skipped"]


class Ratio(SpeedTest):
    """B's speed over A's."""

    a: tuple[float, ...]
    b: tuple[float, ...]
    """Tokens per second, one figure for each round."""
    ratio: float
    interval: tuple[float, float] | None
    """Null if there are too few rounds for one."""
    change: Change

    def describe(self) -> str:
        interval = "{:.3f} to {:.3f}".format(*self.interval) if self.interval else "too few rounds for an interval"
        return f"{self.label}: {self.ratio:.3f} times the speed ({interval})"


class Comparison(Frozen):
    a: str
    b: str
    """The ids of the records in which the two sides were verified."""
    labels: tuple[str, str] = ("", "")
    threshold: float
    looks: int = 1
    """How often it was allowed to be judged. The looks share the risk of a false alarm."""
    differences: dict[str, tuple[str | None, str | None]] = {}
    ratios: tuple[Ratio, ...] = ()
    parts: tuple[Part, ...] = ("speed",)
    changes: tuple[upgrade.Change, ...] = ()
    bisect: str | None = None
    """The command that finds the commit of the first change that blocks."""


class Tuning(Frozen):
    settings: dict[str, str]
    """The winner's changes to the recipe's `run` section."""
    gain: Ratio | None
    """The winner against the recipe's own settings. Null if either gave no speed, or no time was left."""
    findings: tuple[str, ...]
    argv: tuple[str, ...]
    """llama-server with these settings."""
    env: dict[str, str] = {}
    """The variables that it needs."""
    seconds: float


class BisectStep(Frozen):
    commit: str
    subject: str
    answer: Answer
    detail: str
    record: str
    """The id of its own record."""


class Bisection(Frozen):
    good: str
    bad: str
    question: Question | None
    threshold: float
    """The loss of speed that makes a commit bad: half of what the bad end surely loses, and at least --threshold."""
    steps: tuple[BisectStep, ...] = ()
    first_bad: tuple[str, ...] = ()
    """One commit, or several where skipped ones hide which it is."""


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
