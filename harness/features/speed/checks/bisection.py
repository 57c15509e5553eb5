"""The search for the first bad commit, and how a step's record answers the question."""

from collections.abc import Iterator, Mapping, Sequence

from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, passed, undecided
from harness.schema.results import HOST_FAULTS, Check, Failure
from harness.schema.speed import Answer, Commits, Comparison, Question

_ANSWERED_BY: Mapping[Question, tuple[str, ...]] = {
    "build": ("build",),
    "placement": ("placement",),
    "output": ("reply",),
    "score": ("server.score",),
    "speed": (),
}

NAME, QUESTIONS = "bisect", tuple(_ANSWERED_BY)


def is_the_hosts_fault(failure: Failure) -> bool:
    """Whether the machine caused the failure, which then says nothing about the commit.

    A commit that needs more memory than the host has is an `allocation` failure, and is skipped.
    """
    return failure.class_ != "allocation" and failure.reason in HOST_FAULTS


def question_of(failure: Failure, checks: Sequence[Check]) -> Question | None:
    """Return the question that this failure answers with `bad`, if any."""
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
    """Return `good` only on evidence. A commit that failed in another way before giving evidence is skipped."""
    if failure and question_of(failure, checks) == question:
        return "bad"
    own = [check.status for check in checks if check.name in _ANSWERED_BY[question]]
    # Witnesses and servers can still fail placement and output, so these questions need every check to have run.
    cut_short = question in ("placement", "output") and (failure or any(c.status == "inconclusive" for c in checks))
    return "good" if own and set(own) == {"pass"} and not cut_short else "skipped"


def is_no_slower(comparison: Comparison | None) -> bool:
    """Whether every speed is proven to be no lower than the baseline's, within the threshold."""
    if not (comparison and comparison.ratios):
        return False
    return all(each.interval and each.interval[0] >= 1 - comparison.threshold for each in comparison.ratios)


def suspects(commits: Sequence[str], answers: Mapping[str, Answer]) -> Sequence[str]:
    """Return the commits after the last good one, up to the first bad one. `commits` run from good to bad."""
    end = next(index for index, commit in enumerate(commits) if answers.get(commit) == "bad")
    start = max(index for index, commit in enumerate(commits[:end]) if answers.get(commit) == "good")
    return commits[start + 1 : end + 1]


def next_to_try(candidates: Sequence[str], answers: Mapping[str, Answer]) -> str | None:
    untried = [commit for commit in candidates if commit not in answers]
    return untried[(len(untried) - 1) // 2] if untried else None


def check_bisection(evidence: Evidence) -> Iterator[Outcome]:
    if not ((history := evidence.read(NAME, Commits)) and (state := evidence.record.bisection)):
        return
    steps = {step.commit: step for step in state.steps}
    for commit, wanted in ((state.bad, "bad"), (state.good, "good")):
        if commit not in steps:
            return
        if steps[commit].answer != wanted:
            on = f" on {state.question}" if state.question else ""
            yield undecided(NAME, f"--{wanted} {commit[:12]} is not {wanted}{on}: {steps[commit].detail}")
            return
    answers = {commit: step.answer for commit, step in steps.items()}
    left = tuple(suspects(history.commits, answers))
    if next_to_try(left, answers) or left != state.first_bad:
        return
    if len(left) > 1:
        yield undecided(NAME, f"skipped commits hide the first bad one among {', '.join(c[:12] for c in left)}")
    else:
        yield passed(NAME, f"the first bad commit is {left[0]}: {steps[left[0]].subject}")
