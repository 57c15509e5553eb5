"""How a backend's logits are measured and judged."""

import numpy as np
import pytest

from harness.checks.outcome import unavailable, undecided
from harness.features.arithmetic.checks import plan
from harness.features.arithmetic.checks.logits import Limits, judge_cases
from harness.features.arithmetic.compare import parts_on_host, types_not_supported
from harness.features.arithmetic.distances import Node, compare, first_divergence, has_no_number
from harness.features.server.checks.callers import differ
from harness.schema.observation import ComparedCase, Distances, Divergence, Errors
from harness.schema.server import Choice, Continuation
from harness.verdicts.migrations import _judge_distances

LOGITS = np.random.default_rng(0).normal(0, 3, (200, 500)).astype(np.float32)
LIMITS = Limits(model=0.02)
NATIVE = Limits(0.02, frozenset({"BLACKWELL_NATIVE_FP4", "NATIVE_FP8"}))


def changed(index, value):
    copy = LOGITS.copy()
    copy[index] = value
    return copy


def case_with(part, mean, worst=None, rows=100, **fields):
    errors = Errors(scenario="a prompt", part=part, rows=rows, mean=mean, worst=worst or mean)
    return ComparedCase(name="weights", errors=(errors,), **fields)


def status(case, limits=LIMITS, problems=()):
    return judge_cases([case], problems, limits).check.status


@pytest.mark.parametrize(
    ("reference", "candidate", "expected"),
    [
        pytest.param(LOGITS, LOGITS * 1.01, "confirmed", id="rounding"),
        pytest.param(LOGITS, LOGITS + 50, "confirmed", id="a shift changes no probability"),
        pytest.param(LOGITS + 1000, LOGITS[::-1] + 1000, "contradicted", id="a shift hides no error"),
        pytest.param(LOGITS, changed(199, LOGITS[0]), "contradicted", id="one wrong token of many"),
        pytest.param(LOGITS, changed((3, 7), np.nan), "contradicted", id="NaN"),
        pytest.param(changed((3, 7), np.nan), changed((3, 7), np.nan), "contradicted", id="NaN on both sides"),
        pytest.param(LOGITS * 0, LOGITS * 0, "contradicted", id="all zero"),
        pytest.param(changed(np.s_[:, 7], -np.inf), changed(np.s_[:, 7], -np.inf), "confirmed", id="a barred token"),
        pytest.param(LOGITS, changed(np.s_[:, 7], -np.inf), "contradicted", id="a token barred on one side"),
    ],
)
def test_a_models_logits(reference, candidate, expected):
    errors = compare(reference, candidate, ["a prompt"] * len(reference), {plan.LOGITS: slice(None)})
    assert status(ComparedCase(name="model", errors=tuple(errors))) == expected


def test_nan_shows_without_a_reference_and_only_in_its_own_scenario():
    logits, scenarios = changed((199, 7), np.nan), ["prompt"] * 190 + ["decoding"] * 10
    assert [each.mean for each in compare(logits, logits, scenarios, {plan.LOGITS: slice(None)})] == [0, None]
    assert [has_no_number(changed((0, 0), value)) for value in (np.nan, np.inf, -np.inf)] == [True, True, False]


def test_an_error_is_charged_to_its_own_scenario_and_part():
    scenarios, parts = ["prompt"] * 190 + ["decoding"] * 10, {"Q4_0": slice(250), "Q8_0": slice(250, 500)}
    errors = compare(LOGITS, changed(np.s_[190:, 250:], 0), scenarios, parts)
    assert [(each.scenario, each.part) for each in errors if each.mean] == [("decoding", "Q8_0")]


@pytest.mark.parametrize(
    ("part", "error", "is_native", "expected"),
    [
        ("Q4_K", 0.001, False, "confirmed"),
        ("Q4_K", 0.002, False, "contradicted"),
        ("MXFP4", 0.05, False, "contradicted"),
        ("MXFP4", 0.05, True, "confirmed"),
        ("Q4_K", 0.05, True, "contradicted"),
        ("attention", 0.002, False, "confirmed"),
        ("attention", 0.004, False, "contradicted"),
    ],
)
def test_tolerances_follow_the_products_in_a_part(part, error, is_native, expected):
    assert status(case_with(part, error), NATIVE if is_native else LIMITS) == expected


@pytest.mark.parametrize(("kind", "tolerance"), [("MXFP4", 0.2), ("F8_E4M3", 0.05), ("Q4_K", 0.02)])
def test_a_model_is_allowed_more_where_the_device_rounds_its_activations(kind, tolerance):
    case = case_with(plan.LOGITS, 0.0, rounding_types=(kind,))
    assert (NATIVE.tolerance(case, plan.LOGITS), LIMITS.tolerance(case, plan.LOGITS)) == (tolerance, 0.02)


@pytest.mark.parametrize(("tolerance", "expected"), [(0.001, 0.0015), (0.04, 0.003)])
def test_the_recipes_tolerance_loosens_generated_cases_and_never_tightens_them(tolerance, expected):
    assert Limits(tolerance).tolerance(case_with("Q4_K", 0.0), "Q4_K") == pytest.approx(expected)


def test_an_architectures_model_is_allowed_less_than_the_users():
    cases = (case_with(plan.LOGITS, 0.005, is_architecture=each) for each in (True, False))
    assert list(map(status, cases)) == ["contradicted", "confirmed"]


def test_the_cpu_does_not_get_a_gpus_allowance():
    assert status(case_with("MXFP4", 0.05, side="cpu"), NATIVE) == "contradicted"
    assert status(case_with("Q4_K", 0.002, side="cpu"), Limits(0.06)) == "contradicted"
    alone = judge_cases([case_with("Q4_K", 0.002, side="cpu")], (), Limits(0.06, is_for_a_device=False))
    assert alone.check.detail.endswith("makes the tolerances 3 times the default")


@pytest.mark.parametrize(
    ("line", "side", "kind"),
    [
        ("tensor 'blk.27.ffn_up.weight' has invalid ggml type 41 (NONE)", "cpu", "Q1_0 Q2_0 F8_E4M3"),
        ("", "cpu", "F8_E4M3"),
        ("convert.cpp:791: fatal error: unsupport data type=f8_e4m3", "device", "F8_E4M3"),
        ("mmvq.cpp:2654: fatal error: unsupport src0 data type q1_0", "device", "Q1_0"),
        ("Asserting on type 35", "device", "TQ2_0"),
        ("Function kernel_mul_mm_id_tq1_0_f16 was not found in the library", "device", "TQ1_0"),
        ("fatal error: unsupport data type=q4_K", "device", ""),
        ("Asserting on type 35", "cpu", ""),
    ],
)
def test_only_a_new_or_rare_type_may_be_left_out(line, side, kind):
    assert types_not_supported(plan.WEIGHT_TYPES, line, side, is_mute=not line) == kind.split()


def test_no_allowance_accepts_unrelated_logits():
    case = case_with(plan.LOGITS, 1.0, rows=1, rounding_types=("MXFP4",), has_experts=True)
    assert status(case, NATIVE) == "contradicted"


def test_the_host_agreeing_with_itself_confirms_nothing():
    assert status(case_with("Q4_K", 0.0, on_host=("Q4_K",))) == "inconclusive"
    backends = frozenset({("CPU", "MUL_MAT", "ffn_up-1"), ("CUDA0", "MUL_MAT", "ffn_up-0"), ("CPU", "MUL_MAT", "kq-0")})
    assert parts_on_host(plan.Design(("F16", "Q4_K")), backends) == ("attention", "Q4_K")


def test_wrong_logits_come_before_gaps_and_the_devices_gaps_before_the_cpus():
    problems = [unavailable("arithmetic", "the CPU ran out of time"), undecided("arithmetic", "the device did")]
    assert status(case_with("Q4_K", 0.5), problems=problems) == "contradicted"
    assert status(case_with("Q4_K", 0.0), problems=problems) == "inconclusive"


def test_a_failure_names_the_operation():
    operation = "MUL_MAT(q4_K[512,256,1,1], f32[512,1,1,1]) -> f32[256,1,1,1]"
    case = case_with("Q4_K", 0.5, divergence=Divergence(tensor="ffn_up-3", operation=operation, error=0.4))
    failure = judge_cases([case], (), LIMITS).failure
    assert failure.class_ == "output"
    assert failure.summary.endswith(f"the first operation that diverges is {operation}, in ffn_up-3, with NMSE 0.4")


@pytest.mark.parametrize(
    ("factors", "first"),
    [
        ((1, 1.001, 1.5, 3), "c"),
        ((1, np.nan, 1, 1), "b"),
        ((1.02, 1.02, 1.05, 1.05), "c"),
        ((1.01, 1.02, 1.03, 1.04), None),
    ],
)
def test_the_first_divergence_is_a_jump_not_rounding_that_adds_up(factors, first):
    def nodes(scales):
        return [Node(name, "ADD", LOGITS[0] * scale) for name, scale in zip("abcd", scales, strict=True)]

    found = first_divergence(nodes([1] * 4), [Node("only here", "CPY", LOGITS[1]), *nodes(factors)])
    assert (found and found.tensor) == first


@pytest.mark.parametrize(
    "case", [plan.QUICK, *plan.FOR_A_GPU, *plan.FOR_SOFTWARE, *plan.FOR_THE_CPU], ids=lambda case: case.name
)
def test_each_sequence_is_continued_in_order_and_fits_its_context(case):
    tokens = [token for batch in plan.batches(case) for token in plan.tokens_of(batch, 1)]
    for sequence in range(plan.SEQUENCES):
        positions = [token.position for token in tokens if token.sequence == sequence]
        assert positions == list(range(len(positions)))
        assert len(positions) + 256 <= case.context // plan.SEQUENCES


@pytest.mark.parametrize(
    ("mib", "trained", "is_software", "prompt"),
    [(5000, 8192, False, 2176), (40000, None, False, 512), (5000, 512, False, 416), (145, 8192, True, 128)],
)
def test_the_users_model_gets_a_prompt_that_it_can_finish(mib, trained, is_software, prompt):
    assert plan.prompt_for(mib << 20, trained, is_software) == prompt


@pytest.mark.parametrize(("error", "expected"), [(0.001, "confirmed"), (0.03, "contradicted"), (None, "contradicted")])
def test_the_distances_of_earlier_records(error, expected):
    assert _judge_distances(Distances(tokens=8, phases={"prompt": 0, "decode": error}), 0.02).check.status == expected


def answer(*likely):
    choices = tuple(Choice(token=max(each, key=each.get), likely=each) for each in likely)
    return Continuation(text="", choices=choices, cached=0)


@pytest.mark.parametrize(
    ("found", "differs"),
    [
        pytest.param(answer({1: 0.85, 2: 0.15}, {3: 0.52, 4: 0.48}, {5: 1}), False, id="rounding"),
        pytest.param(answer({1: 0.9, 2: 0.1}, {4: 0.52, 3: 0.48}, {9: 1}), False, id="a near tie went the other way"),
        pytest.param(answer({2: 0.9, 1: 0.1}, {3: 0.51, 4: 0.49}, {5: 1}), True, id="another first token"),
        pytest.param(answer({1: 0.4, 2: 0.3}, {3: 0.51, 4: 0.49}, {5: 1}), True, id="the same text, less sure"),
        pytest.param(answer({1: 0.9, 2: 0.1}), True, id="cut short"),
    ],
)
def test_a_servers_answer_is_compared_by_its_probabilities(found, differs):
    assert differ(answer({1: 0.9, 2: 0.1}, {3: 0.51, 4: 0.49}, {5: 1}), found) == differs
