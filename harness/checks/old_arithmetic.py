"""The arithmetic witness in records of earlier releases, which compared one short text through llama-results."""

from collections.abc import Iterator
from typing import Final

from harness.checks.ending import judge_crash
from harness.checks.evidence import Evidence, Process, process_of, recipe_of
from harness.checks.outcome import Outcome, as_required, confirmed, contradicted, unavailable
from harness.checks.placement.check import check_placement, offload_of
from harness.checks.process import RUN
from harness.schema.build import RESULTS
from harness.schema.observation import Distances
from harness.schema.recipe import Expectations

NAME = "arithmetic"
PHASES: Final = ("prompt", "decode")


def check_old_arithmetic(evidence: Evidence) -> Iterator[Outcome]:
    if (distances := evidence.read(NAME, Distances)) and (run := process_of(evidence, RUN)):
        witnesses = recipe_of(evidence).witnesses
        outcome = _why_not_compared(evidence, run, distances) or judge_arithmetic(distances, witnesses.tolerance)
        yield as_required(outcome, witnesses.arithmetic, "output")


def _why_not_compared(evidence: Evidence, run: Process, distances: Distances) -> Outcome | None:
    offload, build = offload_of(run), evidence.record.build
    if not offload.devices:
        return unavailable(NAME, "the model ran on the CPU, so there is nothing to compare")
    if not (build and RESULTS in build.files):
        return unavailable(NAME, f"this llama.cpp has no {RESULTS}")
    for side in ("cpu", *PHASES):
        if problem := _check_side(evidence, side, "none" if side == "cpu" else offload.placement):
            return problem
    return None if distances.phases.keys() == set(PHASES) else unavailable(NAME, f"{RESULTS} wrote no logits")


def _check_side(evidence: Evidence, side: str, placement: str) -> Outcome | None:
    """Each process's own log must show `placement`, or the CPU could be compared with itself."""
    name = f"{NAME}-{side}"
    if (process := process_of(evidence, name)) is None:
        return unavailable(NAME, f"{RESULTS} wrote no logits")
    status, facts = process.observation.status, process.log
    if side != "cpu" and (crash := judge_crash(NAME, RESULTS, status or 0, facts)):
        return crash
    if status != 0:
        ending = "it ran out of time" if status is None else f"it ended with status {status}"
        why = facts.failure.summary if facts.failure else ending
        return unavailable(NAME, f"{RESULTS} gave no logits: {why}; see {name}.log")
    found, outcome = check_placement(process, Expectations(software_device=True), None)
    if found.placement != placement:
        return unavailable(NAME, f"{name}.log shows placement {found.placement}, not {placement}")
    return None if outcome.check.status == "pass" else unavailable(NAME, f"{name}.log: {outcome.check.detail}")


def judge_arithmetic(distances: Distances, tolerance: float) -> Outcome:
    hint = "Try another driver or commit, and witnesses.backend_ops to find the kernel."
    for phase, error in distances.phases.items():
        if error is None:
            return contradicted(NAME, "output", f"the {phase} logits hold NaN or infinity, or are all equal", hint)
        if error > tolerance:
            summary = (
                f"the device's {phase} logits differ from the CPU's by {error:.2g}; the tolerance is {tolerance:g}"
            )
            return contradicted(NAME, "output", summary, hint)
    errors = " and ".join(f"{error:.2g} in {phase}" for phase, error in distances.phases.items())
    return confirmed(
        NAME, f"over {distances.tokens} tokens, the logits differ by {errors}; the tolerance is {tolerance:g}"
    )
