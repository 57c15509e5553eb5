"""A backend's logits against the reference's, or a device's against the CPU's."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.checks.ending import judge_death
from harness.checks.evidence import RUN, Evidence, process_of, recipe_of
from harness.checks.outcome import Outcome, as_required, confirmed, contradicted, unavailable, undecided
from harness.checks.placement.check import offload_of
from harness.checks.process import judge_auxiliary
from harness.features.arithmetic.checks.plan import ATTENTION, CONTROL, EMBEDDINGS, LOGITS
from harness.parsers.lines import Log
from harness.schema.build import SERVER
from harness.schema.observation import ComparedCase, ComparedLogits, Errors
from harness.schema.recipe import Expectations, Witnesses

NAME = "arithmetic"
QUICK = "arithmetic.quick"
OBSERVED = "arithmetic.cases"
MODEL = "model"
DEVICE, CPU = "device", "cpu"
GAVE_UP, CANNOT_EXECUTE = 75, 76
"""The exit statuses of native/probe.c."""
TURNED_OFF = "the recipe has witnesses.arithmetic: off"

# What llama.cpp's test-backend-ops allows for one matrix product or one flash attention.
_PRODUCT = 5e-4
ROUNDED_ACTIVATIONS = {
    "MXFP4": ("BLACKWELL_NATIVE_FP4", 2e-2),
    "NVFP4": ("BLACKWELL_NATIVE_FP4", 2e-2),
    "F8_E4M3": ("NATIVE_FP8", 5e-3),
}
"""For a weight type, the backend's feature that rounds the activations to that type too, and what is then allowed."""
# The reference keeps keys and values as they are, so that it holds however llama.cpp may quantize them.
CACHE_ROUNDING = {"q4_0": 0.045, "q4_1": 0.045, "iq4_nl": 0.045, "q5_0": 0.012, "q5_1": 0.012}
_FEED_FORWARD_PRODUCTS, _ATTENTION_PRODUCTS = 3, 6
_MODEL_PRODUCTS = 10
_ARCHITECTURE = 2e-3  # test-llama-archs allows a twentieth of this, on other tokens
# test-backend-ops has uniform inputs. Ours have outliers, which cost more when they set the scale of four bits.
_IN_FOUR_BITS = 3
# The mean of few rows scatters: one row may be this many times the tolerance, and 100 rows no more than it.
_ONE_ROW = 10
# Rounding can give a token other experts, which moves its row without any fault.
_ONE_ROW_WITH_EXPERTS = 25
_FEATURE = re.compile(r"\b(BLACKWELL_NATIVE_FP4|NATIVE_FP8) = 1")


class Limits(NamedTuple):
    model: float
    """For the user's model."""
    features: frozenset[str] = frozenset()
    is_for_a_device: bool = True

    def loosening(self, case: ComparedCase) -> float:
        """A tolerance above the default is the one way to accept a backend that rounds more than we assume."""
        return 1 if case.side == CPU and self.is_for_a_device else max(1, self.model / Witnesses().tolerance)

    def tolerance(self, case: ComparedCase, part: str) -> float:
        if case.is_architecture:
            return self.loosening(case) * _ARCHITECTURE
        if part == LOGITS:
            return max([self.model, *(_MODEL_PRODUCTS * self._product(kind) for kind in self._rounded(case))])
        products = _ATTENTION_PRODUCTS if part == ATTENTION else _FEED_FORWARD_PRODUCTS
        product = _PRODUCT if case.side == CPU else self._product(part)
        products *= _IN_FOUR_BITS if product > 0.01 else 1
        cache = CACHE_ROUNDING.get(case.cache_type or "", 0) if case.against != CPU else 0
        return self.loosening(case) * product * products + cache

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
    recipe, features = recipe_of(evidence), evidence.parse(f"{RUN}.log", _features)
    return Limits(recipe.witnesses.tolerance, features, recipe.expected_offload != "none")


def _features(log: Log) -> frozenset[str]:
    pieces = (piece for piece in log.pieces if "NATIVE_FP" in piece)  # much faster than the pattern
    return frozenset(name for piece in pieces for name in _FEATURE.findall(piece))


def check_arithmetic(evidence: Evidence) -> Iterator[Outcome]:
    if compared := evidence.read(OBSERVED, ComparedLogits):
        wanted = recipe_of(evidence).witnesses.arithmetic
        outcome = unavailable(NAME, TURNED_OFF) if wanted == "off" else _judge(evidence, compared)
        yield as_required(outcome, wanted, "output")


def check_quick(evidence: Evidence) -> Iterator[Outcome]:
    if compared := evidence.read(QUICK, ComparedLogits):
        yield _judge(evidence, compared).named(QUICK)


def _judge(evidence: Evidence, compared: ComparedLogits) -> Outcome:
    if compared.cases:
        return judge_all(evidence, compared.cases, limits_of(evidence))
    # Only before evidence format 5 can a healthy run have no case.
    run = process_of(evidence, RUN)
    if not (run and offload_of(run).devices):
        return unavailable(NAME, "the model ran on the CPU, so there is nothing to compare")
    why = not run.observation.can_preload and run.observation.why_untraced
    return unavailable(NAME, f"it needs the probe, and {why}") if why else undecided(NAME, "no logits were compared")


def judge_all(evidence: Evidence, cases: Sequence[ComparedCase], limits: Limits) -> Outcome:
    return judge_cases(cases, [problem for case in cases if (problem := check_sides(evidence, case))], limits)


def check_sides(evidence: Evidence, case: ComparedCase) -> Outcome | None:
    """Each process must show its own placement, or the CPU could do a device's work."""
    gap = f"case {case.name} was not compared"
    if case.method is None:
        record, is_wanted = evidence.record, recipe_of(evidence).witnesses.arithmetic != "off"
        if is_wanted and record.subject == "source" and record.evidence_format >= 5:
            return undecided(NAME, f"{gap}: {case.gap}. Add {SERVER} to build.targets, or update the harness")
        return unavailable(NAME, f"{gap}: {case.gap}")
    own, other = _check_process(evidence, case, case.name, case.side), None
    if case.against == CPU:
        other = _check_process(evidence, case, case.name, CPU)
    elif own and own.failure and case.method == "probe":
        other = _check_process(evidence, case, CONTROL.name, CPU)
    # If the other process crashes too, the preloaded probe may be the cause, and the backend is not blamed.
    if own and own.failure and not (other and other.failure):
        return own.about(f"in case {case.name} on {_place(case)}")
    if problem := (other if other and other.failure else own or other):
        return undecided(NAME, f"{gap}: {problem.check.detail}")
    return undecided(NAME, f"{gap}: {case.gap or 'it gave no logits'}") if case.gap or not case.errors else None


def _check_process(evidence: Evidence, case: ComparedCase, stem: str, side: str) -> Outcome | None:
    if (process := process_of(evidence, name := process_name(stem, side))) is None:
        return undecided(NAME, case.gap or f"{name} did not run")
    seen, log = process.observation, process.log
    # A library that lacks something, such as a BLAS, may exit in the middle of a batch.
    if case.against != CPU and log.load.splits and not log.failure and 0 < (seen.status or 0) != GAVE_UP:
        return judge_death(seen.program, seen.status or 0, log, 0).named(NAME).at("witness")
    on_device = Expectations(min_devices=1, software_device=True, host_kv_cache=True)
    return judge_auxiliary(NAME, name, process, Expectations(offload="none") if side == CPU else on_device)


def _place(case: ComparedCase) -> str:
    place = f"the CPU's {case.variant} variant" if case.variant else "the CPU" if case.side == CPU else "the device"
    return f"{place} under qemu" if case.is_emulated else place


def judge_cases(cases: Sequence[ComparedCase], problems: Sequence[Outcome], limits: Limits) -> Outcome:
    """`problems` are those of the cases' processes. Wrong logits and crashes come before gaps."""
    for case in cases:
        if errors := limits.first_excess(case):
            return _contradiction(case, errors, limits)
    if problems:
        return min(problems, key=lambda each: (not each.failure, each.check.status == "unavailable"))
    compared = [(case, each) for case in cases for each in case.errors if each.part not in case.on_host]
    if {case.side for case, _ in compared} != {case.side for case in cases}:
        return undecided(NAME, "the device computed nothing that could be compared")
    share, closest = max((limits.share(case, each), f"{case.name} on {_place(case)}") for case, each in compared)
    agree = f"all {len(cases)} cases agree; {closest} is closest to its tolerance, at {share:.0%}"
    return confirmed(
        NAME, "; ".join(dict.fromkeys([agree, *(note for case in cases for note in _notes(case, limits))]))
    )


def _notes(case: ComparedCase, limits: Limits) -> Iterator[str]:
    if (factor := limits.loosening(case)) > 1:
        yield f"witnesses.tolerance makes the tolerances {factor:.3g} times the default"
    if case.name == MODEL:
        yield f"the model's logits differ by up to {max(each.mean or 0 for each in case.errors):.2g}"
    if case.on_host:
        yield f"not compared in {case.name}, as the host computed them: {', '.join(case.on_host)}"
    if case.left_out:
        yield f"left out of {case.name} on {_place(case)}: {', '.join(case.left_out)}"
    if case.is_emulated:
        yield "under qemu, the prompts are short and there is one sequence"
    if case.method != "probe" and case.side == DEVICE:
        yield "without the probe, it was not seen where each operation ran"
    if case.method == "server":
        yield "through llama-server, only each batch's last token was compared"


def _contradiction(case: ComparedCase, errors: Errors, limits: Limits) -> Outcome:
    named = {LOGITS: "the logits", ATTENTION: "the results of attention", EMBEDDINGS: "the embeddings"}
    what = named.get(errors.part, f"the {errors.part} products")
    wrong = [each.part for each in case.errors if each.scenario == errors.scenario and limits.share(case, each) > 1]
    if is_all := len(wrong) > 2 and {each.part for each in case.errors} == set(wrong):
        what = f"the results of every part, and most of all {what},"
    how = "hold NaN or infinity, or are all equal"
    if errors.mean is None:
        what = "the logits"  # one NaN spreads to every part
    else:
        whose, tolerance = "CPU's" if case.against == CPU else "reference", limits.tolerance(case, errors.part)
        how = f"differ from the {whose} by {errors.mean:.2g} (worst token {errors.worst:.2g}, tolerance {tolerance:g})"
        if not is_all and (others := [each for each in wrong if each != errors.part]):
            how += f"; also wrong: {', '.join(others)}"
    summary = f"in case {case.name}, with {errors.scenario}, {what} on {_place(case)} {how}"
    if found := case.divergence:
        size = "NaN or infinity" if found.error is None else f"NMSE {found.error:.2g}"
        summary += f"; the first operation that diverges is {found.operation}, in {found.tensor}, with {size}"
    if case.side == CPU:
        advice = "Build with another compiler or commit, and without patches or flags of your own."
    elif found:
        advice = "Report the operation with your driver's version, and try another driver or commit."
    elif case.method == "probe":
        advice = "No operation stands out: the fault is small, in a fused kernel, or the CPU's too. Try another driver."
    else:
        advice = "Without the probe the operation cannot be named. witnesses.backend_ops may find the kernel."
    hint = f"{advice} {process_name(case.name, case.side)}.log has the settings."
    return contradicted(NAME, "output", summary, hint)
