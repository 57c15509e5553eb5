"""The judge: evidence in, checks and a verdict out. Every command that writes a record uses it, and so does `audit`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from harness.checks.ending import with_cpu_features
from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, undecided, verdict_of, worst
from harness.checks.scope import CheckRule, Scope
from harness.features.arithmetic import checks as arithmetic
from harness.features.artifacts import checks as artifacts
from harness.features.originals import checks as originals
from harness.features.run import checks as run
from harness.features.server import checks as server
from harness.features.speed import checks as speed
from harness.features.upgrade import checks as upgrade
from harness.features.watch import checks as watch
from harness.schema.results import Failure, Verdict

CHECKS: tuple[CheckRule, ...] = (
    *artifacts.ROWS,
    *originals.ROWS,
    *run.ROWS,
    *watch.ROWS,
    *arithmetic.ROWS,
    originals.OUTPUTS,
    *upgrade.ROWS,
    *speed.ROWS,
    *server.ROWS,
    upgrade.AGAINST_PRODUCTION,
)
"""Every check, in the order of the report."""


@dataclass(frozen=True)
class Judgement:
    rules: Mapping[str, CheckRule]
    """The rows that apply to the run."""
    judged: tuple[Outcome, ...]
    lacking: tuple[CheckRule, ...]
    """The rows that are required today, and have no evidence."""
    evidence_format: int

    @property
    def missing(self) -> list[str]:
        """The checks that this record must have, and does not."""
        return [rule.name for rule in self.lacking if rule.since <= self.evidence_format]

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        """Return the checks to report. Missing evidence is listed only if nothing else keeps the run from passing."""
        if worst(self.judged):
            return self.judged
        return (*self.judged, *(undecided(name, f"the {name} check has no evidence") for name in self.missing))

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.outcomes)

    @property
    def failure(self) -> Failure | None:
        """Return the first failure or, if a later check shows its cause, that check's failure."""
        failures = {each.check.name: each.failure for each in reversed(self.judged) if each.failure}
        if (first := next((each.check.name for each in self.judged if each.failure), None)) is None:
            return None
        explainers = self.rules[first].explained_by if first in self.rules else ()
        return next(failures[name] for name in (*explainers, first) if name in failures)

    def wants(self, checks: Collection[str]) -> bool:
        """Whether to do the work for `checks`: nothing has failed, or each failure still waits for one of them."""
        awaited = set(checks) & set(self.missing)
        failing = (self.rules.get(each.check.name) for each in self.judged if each.failure)
        return all(rule and awaited & {*rule.explained_by, *rule.followed_by} for rule in failing)


def judge(evidence: Evidence, ending: Outcome | None = None, table: Sequence[CheckRule] = CHECKS) -> Judgement:
    """`ending` is what stopped the run early. It cannot be a pass."""
    scope = Scope(evidence)
    rules = {rule.name: rule for rule in table if rule.applies(scope)}
    found = {name: [each.at(rule.stage) for each in rule.judge(scope)] for name, rule in rules.items()}
    outcomes = (*chain.from_iterable(found.values()), *filter(None, [worst([ending])]))
    judged = tuple(with_cpu_features(each, evidence.record) for each in outcomes)
    lacking = tuple(rule for name, rule in rules.items() if not (found[name] or rule.optional(scope)))
    return Judgement(rules, judged, lacking, evidence.record.evidence_format)
