"""What checks read: a record, and the files beside it."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, Protocol, TypeVar

from pydantic import BaseModel

from harness.parsers.command_line import as_started
from harness.parsers.llama_log import read_facts
from harness.parsers.log_facts import LogFacts
from harness.parsers.trace import SUFFIX, TracedModel, read_trace
from harness.schema.observation import Observation
from harness.schema.recipe import Recipe
from harness.schema.record import Record
from harness.schema.server import ServerTarget

T = TypeVar("T")
Observed = TypeVar("Observed", bound=BaseModel)

RUN, TRACE, TARGET, ROUTER = "run", "trace", "check-server", "server.router"


class Evidence(Protocol):
    @property
    def record(self) -> Record: ...

    def read(self, name: str, kind: type[Observed]) -> Observed | None:
        """Return NAME.observed.json, or None if there is none. Raises `ValueError` if it is malformed."""

    def parse(self, filename: str, parser: Callable[..., T], *args: Hashable) -> T:
        """Return `parser(log, *args)`, which is computed once. A missing file is an empty log."""

    def reuse(self, function: Callable[..., T], *args: object) -> T:
        """Return `function(*args)`, which is computed once for equal arguments. Nobody may change them or it."""


class Process(NamedTuple):
    """One start of a llama.cpp program."""

    observation: Observation
    log: LogFacts
    traced: TracedModel | None = None
    beside: tuple[TracedModel, ...] = ()
    """The other files whose weights the trace shows, such as a projector."""
    missing: Mapping[str, str] = {}
    """By a check's name, why evidence that should exist does not."""
    state: str = "still ran"
    """What became of a process that has no status, and did not have to be stopped."""


def process_of(evidence: Evidence, name: str) -> Process | None:
    seen = evidence.read(name, Observation)
    return process_from(evidence, name, seen) if seen else None


def process_from(evidence: Evidence, name: str, seen: Observation) -> Process:
    trace = evidence.parse(f"{name}{SUFFIX}", read_trace) if seen.traced else None
    traced = trace.model_at(seen.model_path) if trace and not trace.damage else None
    beside = (
        tuple(each for each in trace.loads.values() if each.weights and each is not traced) if trace and traced else ()
    )
    missing = {TRACE: seen.why_untraced or ""} if seen.lacks_trace else {}
    return Process(seen, evidence.parse(f"{name}.log", read_facts, seen.log_format), traced, beside, missing)


def target_of(evidence: Evidence) -> ServerTarget | None:
    """Return what `check-server` was asked, or None for any other command."""
    return evidence.read(TARGET, ServerTarget) if evidence.record.kind == "check-server" else None


def recipe_of(evidence: Evidence) -> Recipe:
    """Return the settings that applied. A `check-server` has them even if it was given no recipe."""
    target = target_of(evidence)
    if recipe := evidence.record.recipe or (target and target.recipe):
        return as_started(recipe)
    raise LookupError("the record has no recipe")
