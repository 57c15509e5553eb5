"""The device against the CPU, on lavapipe with and without planted bugs. benchmarks/driver_bugs.py tries them all."""

import pytest

from harness.analysis.plan import FOR_SOFTWARE
from tests.records.test_audit_derives_every_check import assert_each_loss_is_found
from tests.support.broken_driver import planted

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("vulkan_build")]


def test_a_deep_run_passes_and_audit_needs_both_sides_of_a_case(harness):
    result = harness.verify("vulkan-software", "--deep", settings=["server={}"], code=0)
    statuses = [result.check(name)["status"] for name in ("arithmetic", "server.callers", "server.cache")]
    assert statuses == ["confirmed", "pass", "pass"]
    assert "4 callers at once" in result.check("server.callers")["detail"]
    assert all(f"arithmetic-{case.name}-cpu.log" in result.json["files"] for case in FOR_SOFTWARE)
    sides = [f"arithmetic-weights-{side}" for side in ("device", "cpu")]
    evidence = [f"{side}.{suffix}" for side in sides for suffix in ("log", "observed.json")]
    assert_each_loss_is_found(harness.folder(result), ["arithmetic.cases.observed.json", *evidence])


@pytest.mark.parametrize("bug", ["rope-sine-as-tanh", "softmax-exp2", "flash-exp2", "mask-ignored"])
def test_plain_verify_fails_on_a_broken_kernel(harness, tmp_path, bug):
    result = harness.verify("vulkan-software", settings=[planted(bug, tmp_path)], code=1)
    assert result.failure["class"] == "output"
    assert harness.audit(result) == ("sound", "fail")


def test_an_error_too_small_for_the_canary_is_found_and_named(harness, tmp_path):
    result = harness.verify("vulkan-software", settings=[planted("rope-coarse-sine", tmp_path)], code=1)
    assert (result.check("reply")["status"], result.check("arithmetic.quick")["status"]) == ("pass", "contradicted")
    assert "the first operation that diverges is ROPE(f32[64," in result.failure["summary"]


def test_a_bug_of_large_batches_needs_a_deep_run(harness, tmp_path):
    settings = [planted("norm-256-groups", tmp_path)]
    harness.verify("vulkan-software", settings=settings, code=0)
    failure = harness.verify("vulkan-software", "--deep", settings=settings, code=1).failure
    assert failure["class"] == "output"
    assert "the first operation that diverges is " in failure["summary"]
