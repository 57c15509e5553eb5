"""The device's logits against the CPU's: on one small batch in every `verify`, and on much more under `--deep`."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.checks.evidence import RUN, Evidence, process_of, recipe_of
from harness.checks.outcome import Outcome, as_required, confirmed, contradicted, unavailable, undecided
from harness.checks.placement.check import offload_of
from harness.checks.process import judge_auxiliary
from harness.features.arithmetic.checks.plan import ATTENTION, LOGITS
from harness.parsers.lines import Log
from harness.schema.observation import ComparedCase, ComparedLogits, Errors
from harness.schema.recipe import Expectations, Witnesses

NAME = "arithmetic"
QUICK = "arithmetic.quick"
OBSERVED = "arithmetic.cases"
DEVICE, CPU = "device", "cpu"

# What llama.cpp's test-backend-ops allows for one matrix product or one flash attention.
_PRODUCT = 5e-4
ROUNDED_ACTIVATIONS = {
    "MXFP4": ("BLACKWELL_NATIVE_FP4", 2e-2),
    "NVFP4": ("BLACKWELL_NATIVE_FP4", 2e-2),
    "F8_E4M3": ("NATIVE_FP8", 5e-3),
}
"""For a weight type, the backend's feature that rounds the activations to that type too, and what is then allowed."""
_FEED_FORWARD_PRODUCTS, _ATTENTION_PRODUCTS = 3, 6
_MODEL_PRODUCTS = 10
# The mean of few rows scatters: one row may be this many times the tolerance, and 100 rows no more than it.
_ONE_ROW = 10
# Rounding can give a token other experts, which moves its row without any fault.
_ONE_ROW_WITH_EXPERTS = 25
_FEATURE = re.compile(r"\b(BLACKWELL_NATIVE_FP4|NATIVE_FP8) = 1")


class Limits(NamedTuple):
    model: float
    """For the user's model."""
    features: frozenset[str] = frozenset()

    def tolerance(self, case: ComparedCase, part: str) -> float:
        if part == LOGITS:
            return max([self.model, *(_MODEL_PRODUCTS * self._product(kind) for kind in self._rounded(case))])
        # A tolerance above the default is the one way to accept a device that rounds more than these limits assume.
        loosened = max(1, self.model / Witnesses().tolerance)
        return loosened * self._product(part) * (_ATTENTION_PRODUCTS if part == ATTENTION else _FEED_FORWARD_PRODUCTS)

    def _product(self, kind: str) -> float:
        feature, allowed = ROUNDED_ACTIVATIONS.get(kind, (None, _PRODUCT))
        return allowed if feature in self.features else _PRODUCT

    def _rounded(self, case: ComparedCase) -> list[str]:
        return [kind for kind in case.rounding_types if self._product(kind) > _PRODUCT]

    def share(self, case: ComparedCase, errors: Errors) -> float:
        """Return how much of what is allowed the errors use up. Above 1, they are too large."""
        if errors.mean is None or errors.worst is None:
            return math.inf
        tolerance, one_row = self.tolerance(case, errors.part), _ONE_ROW_WITH_EXPERTS if case.has_experts else _ONE_ROW
        for_mean, for_row = (tolerance * max(1, one_row / math.sqrt(rows)) for rows in (errors.rows, 1))
        # Unrelated logits differ by 1 or more, which no allowance may reach.
        return max(errors.mean / min(for_mean, max(tolerance, 0.5)), errors.worst / min(for_row, max(tolerance, 0.9)))

    def first_excess(self, case: ComparedCase) -> Errors | None:
        """Return the worst part of the first scenario that fails. Later ones inherit its errors through the cache."""
        failing = [each for each in case.errors if self.share(case, each) > 1]
        first = (each for each in failing if each.scenario == failing[0].scenario)
        return max(first, key=lambda each: self.share(case, each), default=None)


def process_name(case: str, side: str) -> str:
    return f"{NAME}-{case}-{side}"


def limits_of(evidence: Evidence) -> Limits:
    return Limits(recipe_of(evidence).witnesses.tolerance, evidence.parse(f"{RUN}.log", _features))


def _features(log: Log) -> frozenset[str]:
    return frozenset(name for piece in log.pieces for name in _FEATURE.findall(piece))


def check_arithmetic(evidence: Evidence) -> Iterator[Outcome]:
    if compared := evidence.read(OBSERVED, ComparedLogits):
        yield as_required(_judge(evidence, compared), recipe_of(evidence).witnesses.arithmetic, "output")


def check_quick(evidence: Evidence) -> Iterator[Outcome]:
    if compared := evidence.read(QUICK, ComparedLogits):
        yield _judge(evidence, compared).named(QUICK)


def why_no_quick(evidence: Evidence) -> str | None:
    """The probe is preloaded as the tracer is, so it has no effect where the tracer had none."""
    run = process_of(evidence, RUN)
    why = run and not run.observation.can_preload and run.observation.why_untraced
    return f"it needs a preloaded library, and {why}. --deep works without" if why else None


def _judge(evidence: Evidence, compared: ComparedLogits) -> Outcome:
    run = process_of(evidence, RUN)
    if not (run and offload_of(run).devices):
        return unavailable(NAME, "the model ran on the CPU, so there is nothing to compare")
    if not compared.cases:
        why = why_no_quick(evidence)
        return unavailable(NAME, why) if why else undecided(NAME, "no logits were compared")
    problems = [problem for case in compared.cases if (problem := check_sides(evidence, case))]
    return judge_cases(compared.cases, problems, limits_of(evidence))


def check_sides(evidence: Evidence, case: ComparedCase) -> Outcome | None:
    """Each process must show its own placement, or the CPU could be compared with itself."""
    gap = f"case {case.name} was not compared"
    if case.method is None:
        return unavailable(NAME, f"{gap}: {case.gap}")
    # Without the probe, nothing tells which parts of a generated model stayed on the host.
    must_be_full = case.method == "server" and any(each.part != LOGITS for each in case.errors)
    on_device = Expectations(
        offload="full" if must_be_full else None, min_devices=1, software_device=True, host_kv_cache=True
    )
    device, cpu = (
        judge_auxiliary(NAME, name, process, expect)
        if (process := process_of(evidence, name := process_name(case.name, side)))
        else undecided(NAME, case.gap or f"{name} did not run")
        for side, expect in ((DEVICE, on_device), (CPU, Expectations(offload="none")))
    )
    # If the CPU crashes too, the preloaded probe may be the cause, and the device is not blamed.
    if device and device.failure and not (cpu and cpu.failure):
        return device
    if problem := (cpu if cpu and cpu.failure else device or cpu):
        return undecided(NAME, f"{gap}: {problem.check.detail}")
    return undecided(NAME, f"{gap}: {case.gap or 'it gave no logits'}") if case.gap or not case.errors else None


def judge_cases(cases: Sequence[ComparedCase], problems: Sequence[Outcome], limits: Limits) -> Outcome:
    """`problems` are those of the cases' processes. Wrong logits and crashes come before gaps."""
    for case in cases:
        if errors := limits.first_excess(case):
            return _contradiction(case, errors, limits)
    if problems:
        return min(problems, key=lambda each: (not each.failure, each.check.status == "unavailable"))
    shares = [(limits.share(c, each), c.name) for c in cases for each in c.errors if each.part not in c.on_host]
    if not shares:
        return undecided(NAME, "the device computed nothing that could be compared")
    share, closest = max(shares)
    notes = [f"every case agrees with the CPU; of {len(cases)}, {closest} is closest to its tolerance, at {share:.0%}"]
    for case in cases:
        if own := [each.mean or 0 for each in case.errors if each.part == LOGITS]:
            notes.append(f"the model's logits differ by up to {max(own):.2g}")
        if case.on_host:
            notes.append(f"not compared in {case.name}, as the host computed them: {', '.join(case.on_host)}")
        if case.left_out:
            notes.append(f"left out of {case.name}: {', '.join(case.left_out)}")
    if any(case.method == "server" for case in cases):
        notes.append("without the probe, only each batch's last token was compared, wherever its operations ran")
    return confirmed(NAME, "; ".join(notes))


def _contradiction(case: ComparedCase, errors: Errors, limits: Limits) -> Outcome:
    what = {LOGITS: "the logits", ATTENTION: "the results of attention"}.get(errors.part, f"the {errors.part} products")
    how = "hold NaN or infinity, or are all equal"
    if errors.mean is not None:
        tolerance = limits.tolerance(case, errors.part)
        how = f"differ from the CPU's by {errors.mean:.2g} (worst token {errors.worst:.2g}, tolerance {tolerance:g})"
    summary = f"in case {case.name}, with {errors.scenario}, {what} on the device {how}"
    if found := case.divergence:
        size = "NaN or infinity" if found.error is None else f"NMSE {found.error:.2g}"
        summary += f"; the first operation that diverges is {found.operation}, in {found.tensor}, with {size}"
        advice = "Report the operation with your driver's version, and try another driver or commit."
    elif case.method == "probe":
        advice = "No single operation stands out: the fault is small, or in a fused kernel. Try another driver."
    else:
        advice = "Without the probe the operation cannot be named. witnesses.backend_ops may find the kernel."
    hint = f"{advice} {process_name(case.name, DEVICE)}.log has the device and the settings."
    return contradicted(NAME, "output", summary, hint)
