"""A check together with the failure behind it, and the verdict that several add up to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from harness.errors import StageError
from harness.schema.results import Check, Citation, Failure, FailureClass, Stage, Verdict


@dataclass(frozen=True)
class Outcome:
    check: Check
    failure: Failure | None = None

    def at(self, stage: Stage) -> "Outcome":
        return Outcome(self.check, self.failure and self.failure.model_copy(update={"stage": stage}))

    def named(self, name: str) -> "Outcome":
        return Outcome(self.check.model_copy(update={"name": name}), self.failure)

    def about(self, what: str) -> "Outcome":
        """Say what it is of, such as one of several models."""
        check = self.check.model_copy(update={"detail": f"{what}: {self.check.detail}"})
        failure = self.failure and self.failure.model_copy(update={"summary": f"{what}: {self.failure.summary}"})
        return Outcome(check, failure)


def passed(name: str, detail: str) -> Outcome:
    return Outcome(Check(name=name, status="pass", detail=detail))


def undecided(name: str, detail: str) -> Outcome:
    return Outcome(Check(name=name, status="inconclusive", detail=detail))


def failed(name: str, class_: FailureClass, summary: str, hint: str, evidence: Iterable[Citation] = ()) -> Outcome:
    return failed_with(name, Failure(class_=class_, stage="run", summary=summary, hint=hint, evidence=tuple(evidence)))


def failed_with(name: str, failure: Failure) -> Outcome:
    return Outcome(Check(name=name, status="fail", detail=failure.summary), failure)


def failure_of(error: StageError) -> Failure:
    return Failure(**{name: getattr(error, name) for name in Failure.model_fields})


def confirmed(name: str, detail: str) -> Outcome:
    return Outcome(Check(name=name, status="confirmed", detail=detail))


def contradicted(
    name: str, class_: FailureClass, summary: str, hint: str, evidence: Iterable[Citation] = ()
) -> Outcome:
    failure = Failure(class_=class_, stage="witness", summary=summary, hint=hint, evidence=tuple(evidence))
    return Outcome(Check(name=name, status="contradicted", detail=summary), failure)


def unavailable(name: str, reason: str) -> Outcome:
    return Outcome(Check(name=name, status="unavailable", detail=reason))


def as_required(outcome: Outcome, setting: str, class_: FailureClass) -> Outcome:
    """Turn an unavailable witness into a failure if the recipe requires it."""
    check = outcome.check
    if check.status != "unavailable" or setting != "required":
        return outcome
    summary = f"the recipe requires the {check.name} witness, which is unavailable: {check.detail}"
    hint = f"Fix that, or change witnesses.{check.name} in the recipe."
    return Outcome(check, Failure(class_=class_, stage="witness", summary=summary, hint=hint))


def first_failure(outcomes: Iterable[Outcome]) -> Failure | None:
    return next((outcome.failure for outcome in outcomes if outcome.failure), None)


def worst(outcomes: Iterable[Outcome | None]) -> Outcome | None:
    """Return the first failure or else the first doubt. None if nothing speaks against a pass."""
    against = (each for each in outcomes if each and (each.failure or each.check.status == "inconclusive"))
    return min(against, key=lambda each: not each.failure, default=None)


def verdict_of(outcomes: Sequence[Outcome]) -> Verdict:
    """A pass needs positive evidence: some check that passed, and none that failed or could not be decided."""
    if first_failure(outcomes):
        return "fail"
    statuses = {outcome.check.status for outcome in outcomes}
    return "pass" if "pass" in statuses and "inconclusive" not in statuses else "inconclusive"
