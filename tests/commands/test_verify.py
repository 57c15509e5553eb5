"""`verify` from the command line, on the stand-ins, with the audit of each record."""

import shutil

import pytest


@pytest.mark.parametrize(("recipe", "placement"), [("cpu", "none"), ("vulkan-software", "full")])
def test_a_run_that_is_placed_as_expected_passes(harness, stand_ins, canary, recipe, placement):
    model = shutil.copy(canary, "a copy.gguf")
    result = harness.verify(recipe, "--bin-dir", stand_ins.bin_dir, "--model", model, code=0)
    assert (result.json["offload"]["placement"], result.json["run"]["reply"]) == (placement, "READY")
    assert harness.audit(result) == ("sound", "pass")


def test_a_fallback_to_the_cpu_fails(harness, stand_ins):
    env = {"STAND_IN_LOG": "fallback"}
    result = harness.verify("vulkan-software", "--bin-dir", stand_ins.bin_dir, env=env, code=1)
    assert (result.failure["class"], result.json["offload"]["placement"]) == ("placement", "none")
    assert harness.audit(result) == ("sound", "fail")


def test_a_build_from_source_passes_with_its_server_and_fails_with_a_wrong_reply(harness, runnable_project):
    passing = harness.verify("cpu", *runnable_project.flags, settings=["server={}"], code=0)
    assert passing.json["source"]["commit"] == runnable_project.head
    assert passing.check("server.chat")["status"] == "pass"
    assert harness.audit(passing) == ("sound", "pass")

    failing = harness.verify("cpu", *runnable_project.flags, env={"STAND_IN_REPLY": "?"}, code=1)
    assert (failing.failure["class"], failing.check("reply")["status"]) == ("output", "fail")
    assert harness.audit(failing) == ("sound", "fail")


def test_the_operations_of_a_run_on_the_cpu_are_confirmed(harness, stand_ins):
    result = harness.verify("cpu", "--bin-dir", stand_ins.bin_dir, settings=["witnesses.operations=required"], code=0)
    assert result.check("operations")["status"] == "confirmed"
    assert harness.audit(result) == ("sound", "pass")


@pytest.mark.parametrize(
    ("arithmetic", "status", "verdict"), [("right", "confirmed", "pass"), ("wrong", "contradicted", "fail")]
)
def test_the_kernel_tests_check_the_devices_arithmetic(harness, stand_ins, arithmetic, status, verdict):
    settings, env = ["witnesses.backend_ops=[ADD]"], {"STAND_IN_ARITHMETIC": arithmetic}
    result = harness.verify("vulkan-software", "--bin-dir", stand_ins.bin_dir, settings=settings, env=env)
    assert result.check("backend_ops")["status"] == status
    assert harness.audit(result) == ("sound", verdict)


def test_a_device_that_gives_no_logits_does_not_pass(harness, stand_ins):
    settings = ["witnesses.arithmetic=generated"]
    result = harness.verify("vulkan-software", "--bin-dir", stand_ins.bin_dir, settings=settings, code=4)
    assert "case quick was not compared" in result.check("arithmetic.quick")["detail"]
    assert harness.audit(result) == ("sound", "inconclusive")


@pytest.mark.parametrize(("request_number", "failing"), [(6, "server.callers"), (14, "server.cache")])
def test_a_server_that_answers_another_prompt_fails(harness, stand_ins, request_number, failing):
    """After one request for a draft, four prompts are asked alone, then twice at once, then with the cache."""
    settings = ["server={}", "witnesses.arithmetic=on", f"run.env.STAND_IN_MIX_UP={request_number}"]
    result = harness.verify("cpu", "--bin-dir", stand_ins.bin_dir, settings=settings, code=1)
    assert (result.check(failing)["status"], result.failure["class"]) == ("fail", "output")
    assert result.failure["summary"].endswith("'READY', which is the answer to prompt 1")
    assert harness.audit(result) == ("sound", "fail")


@pytest.mark.parametrize(
    ("setting", "broken", "failing"),
    [
        ("run.flash_attention=auto", "off", ["canary.no_flash_attention"]),
        ("run.flash_attention=on", "off", []),
        ("run.args=[-fa, 'on']", "off", []),
        ("run.args=[-sm, tensor]", "off", []),
        ("run.env.LLAMA_ARG_FLASH_ATTN=0", "off", ["canary"]),
    ],
)
def test_the_canary_uses_every_attention_that_the_recipe_may(harness, stand_ins, canary, setting, broken, failing):
    settings = [setting, f"run.env.STAND_IN_ATTENTION={broken}"]
    arguments = ("cpu", "--bin-dir", stand_ins.bin_dir, "--model", canary)
    result = harness.verify(*arguments, settings=settings, code=len(failing))
    assert [check["name"] for check in result.json["checks"] if check["status"] == "fail"] == failing
    assert not failing or result.failure["class"] == "output"


def test_without_a_trace_the_log_decides(harness, stand_ins):
    result = harness.verify("cpu", "--bin-dir", stand_ins.bin_dir, code=0)
    assert (result.check("trace")["status"], result.json["offload"]["source"]) == ("unavailable", "log")
    assert "operations" not in [check["name"] for check in result.json["checks"]]
