"""A device against the CPU, on the small model of each architecture that llama.cpp's test-llama-archs writes."""

from collections.abc import Iterator

from harness.checks.evidence import Evidence, process_of
from harness.checks.outcome import Outcome, confirmed, unavailable, undecided
from harness.checks.placement.check import offload_of
from harness.features.arithmetic.checks.logits import CPU, DEVICE, judge_all, limits_of, process_name
from harness.schema.observation import ComparedCase, ComparedLogits

NAME = "architectures"

_ABORTED = -6


def why_not_run(evidence: Evidence, case: ComparedCase) -> str | None:
    """Return what cannot run the model. llama.cpp refuses by an error or an abort, and never by another crash."""
    for side, who in ((CPU, "llama-cli cannot run"), (DEVICE, "the backend cannot run")):
        if case.gap and (process := process_of(evidence, process_name(case.name, side))):
            status, failure = process.observation.status or 0, process.log.failure
            is_refused = (status > 0 or status == _ABORTED) and not (failure and failure.class_ == "device")
            if is_refused or (side == CPU and (status or "NaN" in case.gap)):
                return who
    return None


def check_architectures(evidence: Evidence) -> Iterator[Outcome]:
    if (compared := evidence.read(NAME, ComparedLogits)) is None:
        return
    named: dict[str, list[str]] = {}
    cases = []
    for case in compared.cases:
        why, process = why_not_run(evidence, case), process_of(evidence, process_name(case.name, DEVICE))
        cases += [] if why else [case]
        if why or (process and offload_of(process).placement == "partial"):
            named.setdefault(why or "partly on the host", []).append(case.name)
    if cases and cases[0].method is None:
        yield unavailable(NAME, cases[0].gap or "")
        return
    outcome = judge_all(evidence, cases, limits_of(evidence)) if cases else undecided(NAME, "no model was compared")
    if outcome.check.status == "confirmed":
        notes = [outcome.check.detail, *(f"{why}: {', '.join(names)}" for why, names in named.items())]
        notes += [f"no time was left for {len(compared.not_reached)} more"] * bool(compared.not_reached)
        outcome = confirmed(NAME, "; ".join(notes))
    yield outcome.named(NAME)
