"""A row of the table of checks, and the facts about a run that say whether the row applies to it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from harness.checks.evidence import ROUTER, RUN, Evidence, Observed, T, recipe_of
from harness.checks.outcome import Outcome
from harness.checks.process import PROCESS_RULES
from harness.parsers.command_line import is_router
from harness.schema.deployment import Router
from harness.schema.model import Workload
from harness.schema.recipe import Recipe
from harness.schema.results import Stage


class Scope:
    """The evidence, for one judgement."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self.record, kind = evidence, evidence.record, evidence.record.kind
        self._results: dict[object, Any] = {}
        self.kind, self.workload = kind, self.record.workload or Workload.CHAT
        self.verifies, self.checks_a_server = kind == "verify", kind == "check-server"
        self.runs = kind in ("verify", "bench", "tune")
        starts_a_router = bool(self.verifies and self.record.recipe and is_router(self.record.recipe))
        self.routes = starts_a_router or (self.checks_a_server and self.read(ROUTER, Router) is not None)
        self.checks_a_server &= not self.routes
        self.serves = self.checks_a_server or (self.verifies and self.recipe.server is not None)
        self.has_binaries = self.runs or kind == "build" or bool(self.checks_a_server and self.recipe.artifact)

    @cached_property
    def recipe(self) -> Recipe:
        return recipe_of(self._evidence)

    @property
    def is_deep(self) -> bool:
        return self.recipe.witnesses.is_deep

    @property
    def has_original(self) -> bool:
        model = self.record.model
        return bool(self.recipe.model.original or (model and any(each.step == "convert" for each in model.lineage)))

    def read(self, name: str, kind: type[Observed]) -> Observed | None:
        return self._evidence.read(name, kind)

    def parse(self, filename: str, parser: Callable[..., T], *args: Hashable) -> T:
        return self._evidence.parse(filename, parser, *args)

    def reuse(self, function: Callable[..., T], *args: object) -> T:
        return self._evidence.reuse(function, *args)

    def once(self, judge: Callable[["Scope"], T]) -> T:
        """Return `judge(self)`, which several rows share."""
        if judge not in self._results:
            self._results[judge] = judge(self)
        result: T = self._results[judge]
        return result


Condition = Callable[[Scope], object]
Judge = Callable[[Scope], Iterable[Outcome]]


class CheckRule(NamedTuple):
    name: str
    stage: Stage
    judge: Judge
    """Yields nothing until there is evidence. A few checks yield one outcome for each device or reference."""
    applies: Condition
    optional: Condition = lambda _: False
    """Whether a run may pass without this check."""
    explained_by: tuple[str, ...] = ()
    """Later checks that may show the cause of this one's failure. The first of them that fails is reported."""
    followed_by: tuple[str, ...] = ()
    """Other later checks that still run if this one fails."""
    since: int = 1
    """The first evidence format whose records must have this check."""


def rows_of_a_process(judge: Callable[[Scope], Sequence[Outcome]], applies: Condition) -> dict[str, CheckRule]:
    """Return a row for each check of a process. They share their evidence, so only `run` is required."""

    def row(name: str, stage: Stage) -> CheckRule:
        def own(scope: Scope) -> Iterable[Outcome]:
            return (each for each in scope.once(judge) if each.check.name == name)

        return CheckRule(name, stage, own, applies, optional=lambda _: name != RUN)

    return {RUN: row(RUN, "run")} | {rule.check: row(rule.check, rule.stage) for rule in PROCESS_RULES}
