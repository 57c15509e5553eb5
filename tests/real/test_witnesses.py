import pytest

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("vulkan_build")]


def test_the_driver_confirms_a_run_on_the_cpu(harness, cpu_build):
    result = harness.verify("cpu", "--deep", code=0)
    statuses = [result.check(name)["status"] for name in ("driver", "operations", "arithmetic")]
    assert statuses == ["confirmed"] * 3


def test_the_witnesses_of_a_run_on_lavapipe(harness):
    result = harness.verify("vulkan-software", code=0)
    statuses = [result.check(name)["status"] for name in ("driver", "operations", "arithmetic.quick")]
    assert statuses == ["unavailable", "confirmed", "confirmed"]
    assert result.check("operations")["detail"].endswith("the host ran 1 GET_ROWS")


def test_a_required_witness_that_is_unavailable_fails(harness):
    failure = harness.verify("vulkan-software", settings=["witnesses.driver=required"], code=1).failure
    assert "requires the driver witness" in failure["summary"]


def test_attention_on_the_host_behind_a_full_offload(harness):
    result = harness.verify("vulkan-software", settings=["run.args=[-fa, on, -ctk, bf16, -ctv, f16]"], code=1)
    assert "operations.log" not in result.json["files"]
    assert (result.check("placement")["status"], result.check("operations")["status"]) == ("pass", "contradicted")
    assert "FLASH_ATTN" in result.failure["evidence"][0]["text"]


@pytest.mark.long
def test_backend_ops_must_test_each_operation(harness):
    result = harness.verify("vulkan-software", settings=["witnesses.backend_ops=[sqr, NO_SUCH_OP]"], code=1)
    found = [check["status"] for check in result.json["checks"] if check["name"] == "backend_ops"]
    assert found == ["confirmed", "unavailable"]
