"""Whether the steps of a bisection single out one commit."""

from collections.abc import Iterator

from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, passed, undecided
from harness.features.speed.checks.bisection import next_to_try, suspects
from harness.schema.speed_observations import Commits

NAME = "bisect"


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
