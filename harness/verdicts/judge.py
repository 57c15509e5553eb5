"""The judge: evidence in, checks and a verdict out. Every command uses it, and so does `audit`."""

from collections.abc import Collection
from dataclasses import dataclass

from harness.checks.ending import with_cpu_features
from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, undecided, verdict_of
from harness.schema.results import Failure, Verdict
from harness.verdicts.table import CHECKS, RULES


@dataclass(frozen=True)
class Judgement:
    judged: tuple[Outcome, ...]
    missing: tuple[str, ...]
    """The required checks that have no evidence."""

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        """Return the checks to report. Missing evidence is listed only if nothing else keeps the run from passing."""
        if any(each.failure or each.check.status == "inconclusive" for each in self.judged):
            return self.judged
        return (*self.judged, *(undecided(name, f"the {name} check has no evidence") for name in self.missing))

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.outcomes)

    @property
    def failure(self) -> Failure | None:
        """Return the first failure or, if a later check shows its cause, that check's failure."""
        failures = {each.check.name: each.failure for each in reversed(self.judged) if each.failure}
        first = next((each for each in self.judged if each.failure), None)
        return (
            next((failures[name] for name in _explainers(first) if name in failures), first.failure) if first else None
        )

    def allows(self, checks: Collection[str]) -> bool:
        """Whether to do the work for `checks`: nothing has failed, or each failure still wants one of them."""
        awaited = set(checks) & set(self.missing)
        return all(awaited & _wanted_after(each) for each in self.judged if each.failure)

    def ended_by(self, outcome: Outcome) -> "Judgement":
        """Add what stopped the run early. It cannot be a pass."""
        assert outcome.failure or outcome.check.status == "inconclusive"
        return Judgement((*self.judged, outcome), self.missing)


def judge(evidence: Evidence) -> Judgement:
    judged: list[Outcome] = []
    missing = []
    for rule in CHECKS:
        need = rule.need(evidence)
        outcomes = [] if need == "off" else [outcome.at(rule.stage) for outcome in rule.judge(evidence)]
        judged += [with_cpu_features(outcome, evidence.record) for outcome in outcomes]
        if need == "required" and not outcomes and evidence.record.evidence_format >= rule.since:
            missing.append(rule.name)
    return Judgement(tuple(judged), tuple(missing))


def _explainers(outcome: Outcome) -> tuple[str, ...]:
    rule = RULES.get(outcome.check.name)
    return rule.explained_by if rule else ()


def _wanted_after(failure: Outcome) -> set[str]:
    rule = RULES.get(failure.check.name)
    return {*rule.explained_by, *rule.followed_by} if rule else set()
