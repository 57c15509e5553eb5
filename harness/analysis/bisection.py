"""The search for the first bad commit, and what a step's record says to the question."""

import re
from collections.abc import Mapping, Sequence

from harness.schema.results import Check, Failure
from harness.schema.speed import Answer, Comparison, Question

_ANSWERED_BY: Mapping[Question, tuple[str, ...]] = {
    "build": ("build",),
    "placement": ("placement",),
    "output": ("reply",),
    "score": ("server.score",),
    "speed": (),
}
# Signals 1, 2, 9 and 15 come from outside a program.
_HOST_TROUBLE = re.compile(r"was killed|disk is full|No space left on device|ended by signal (1|2|9|15)\b")


def is_the_hosts_fault(failure: Failure) -> bool:
    return failure.class_ in ("build-environment", "crash") and bool(_HOST_TROUBLE.search(failure.summary))


def question_of(failure: Failure, checks: Sequence[Check]) -> Question | None:
    """The question to which a failure is the answer `bad`."""
    if failure.stage == "build" and failure.class_ == "build-environment":
        return "build"
    if failure.class_ in ("placement", "device"):
        return "placement"
    if failure.class_ == "performance":
        return "speed"
    if failure.class_ == "output" and any(c.name == "server.score" and c.status == "fail" for c in checks):
        return "score"
    return "output" if failure.class_ in ("output", "crash", "model-compatibility") else None


def answer_to(question: Question, failure: Failure | None, checks: Sequence[Check]) -> Answer:
    """A commit is good only on evidence. One that failed in another way before giving it is skipped."""
    if failure and question_of(failure, checks) == question:
        return "bad"
    own = [check.status for check in checks if check.name in _ANSWERED_BY[question]]
    # Witnesses and servers can still fault placement and output, so these need all that would have run.
    cut_short = question in ("placement", "output") and (failure or any(c.status == "inconclusive" for c in checks))
    return "good" if own and set(own) == {"pass"} and not cut_short else "skipped"


def is_no_slower(comparison: Comparison | None) -> bool:
    """Whether it is also faster does not matter here."""
    if not (comparison and comparison.ratios):
        return False
    return all(each.interval and each.interval[0] >= 1 - comparison.threshold for each in comparison.ratios)


def suspects(commits: Sequence[str], answers: Mapping[str, Answer]) -> Sequence[str]:
    """`commits` run from the good end to the bad one. These are the ones after the last good, up to the first bad."""
    end = next(index for index, commit in enumerate(commits) if answers.get(commit) == "bad")
    start = max(index for index, commit in enumerate(commits[:end]) if answers.get(commit) == "good")
    return commits[start + 1 : end + 1]


def next_to_try(candidates: Sequence[str], answers: Mapping[str, Answer]) -> str | None:
    untried = [commit for commit in candidates if commit not in answers]
    return untried[(len(untried) - 1) // 2] if untried else None
