"""`self-test` and several devices, on lavapipe."""

import pytest

from tests.records.test_audit_derives_every_check import assert_each_loss_is_found
from tests.support.broken_driver import planted

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("vulkan_build")]


def test_every_control_fails_as_it_should(harness):
    found = harness("self-test", "vulkan-software", "--json", code=0).json
    assert [each["result"] for each in found["trials"]] == ["as expected"] * 7
    assert {each["is_within"] for each in found["distances"]} == {True}
    harness("audit", harness.cwd / "logs" / found["trials"][-1]["record"], code=0)


def test_a_broken_driver_fails_the_self_test(harness, tmp_path):
    found = harness("self-test", "vulkan-software", "--set", planted("rope-sine-as-tanh", tmp_path), "--json", code=1)
    assert [each["result"] for each in found.json["trials"]] == ["wrong", *["not run"] * 6]


def test_the_canary_reaches_more_devices_than_it_has_layers(harness):
    settings = ["run.env.GGML_VK_VISIBLE_DEVICES='0,0,0,0,0,0'", "expect.min_devices=6", "run.flash_attention=on"]
    result = harness.verify("vulkan-software", settings=settings, code=0)
    assert len(result.json["offload"]["devices"]) == 6
    assert result.check("canary.each_device")["detail"].endswith("Vulkan4, Vulkan5")
    assert harness.audit(result) == ("sound", "pass")
    assert_each_loss_is_found(harness.folder(result), ["canary-Vulkan5.log", "canary-Vulkan5.observed.json"])
