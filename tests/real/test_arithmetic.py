"""A device's arithmetic, on lavapipe with and without planted bugs. benchmarks/driver_bugs.py tries them all."""

import re

import pytest

from tests.records.test_audit_derives_every_check import assert_each_loss_is_found
from tests.support.broken_driver import planted
from tests.support.command import ROOT

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("vulkan_build")]


def test_audit_needs_the_process_of_a_case(harness):
    result = harness.verify("vulkan-software", code=0)
    evidence = ["arithmetic-quick-device.log", "arithmetic-quick-device.observed.json"]
    assert_each_loss_is_found(harness.folder(result), ["arithmetic.quick.observed.json", *evidence])


def test_a_servers_callers_and_cache(harness, cpu_build):
    result = harness.verify("cpu", "--deep", settings=["server={}"], code=0)
    assert result.check("server.callers")["detail"].startswith("4 callers at once each got their own answer")
    assert result.check("server.cache")["detail"].endswith("of them used the prompt cache")


@pytest.mark.parametrize("bug", ["rope-sine-as-tanh", "softmax-exp2"])
def test_plain_verify_fails_on_a_broken_kernel(harness, tmp_path, bug):
    result = harness.verify("vulkan-software", settings=[planted(bug, tmp_path)], code=1)
    assert result.failure["class"] == "output"
    assert harness.audit(result) == ("sound", "fail")


def test_an_error_too_small_for_the_canary_is_found_and_named(harness, tmp_path):
    result = harness.verify("vulkan-software", settings=[planted("rope-coarse-sine", tmp_path)], code=1)
    assert (result.check("reply")["status"], result.check("arithmetic.quick")["status"]) == ("pass", "contradicted")
    assert "the first operation that diverges is ROPE(f32[64," in result.failure["summary"]


def test_neither_a_branch_that_does_not_run_nor_reordered_nodes_are_blamed(harness, tmp_path):
    failure = harness.verify("vulkan-software", settings=[planted("glu-coarse-division", tmp_path)], code=1).failure
    assert "the first operation that diverges is SWIGLU(" in failure["summary"]


def test_a_users_recipe_finds_a_bug_of_large_batches(harness, tmp_path):
    settings = [planted("norm-256-groups", tmp_path)]
    assert "arithmetic" in harness("verify", "vulkan-software", "--set", *settings, code=0).stdout.partition("\n")[0]
    (harness.cwd / "own.yaml").write_text(
        (ROOT / "recipes/vulkan-software.yaml").read_text().partition("witnesses:")[0]
    )
    failure = harness.verify("own.yaml", settings=settings, code=1).failure
    assert failure["class"] == "output"
    assert re.search(r"the first operation that diverges is (RMS_NORM|MUL)\(f32\[256,512,", failure["summary"])


def test_each_device_of_a_split_is_compared_alone(harness):
    settings = ["run.env.GGML_VK_VISIBLE_DEVICES='0,0'"]
    files = harness.verify("vulkan-software", settings=settings, code=0).json["files"]
    assert {f"arithmetic-quick-Vulkan{number}-device.log" for number in (0, 1)} <= files.keys()
