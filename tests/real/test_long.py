"""Real cases that need downloads or further builds."""

import platform
from pathlib import Path

import pytest

from harness import load_recipe
from harness.features.arithmetic.checks.plan import FOR_SOFTWARE
from tests.records.test_audit_derives_every_check import assert_each_loss_is_found
from tests.support import models
from tests.support.command import Harness

pytestmark = pytest.mark.long


@pytest.fixture(scope="session")
def smollm2(cpu_build, tmp_path_factory):
    model = load_recipe("smollm2").model
    args = ["model", f"hf:{model.hf}@{model.revision}", "--quantize", "Q8_0", "--json"]
    return Path(Harness(tmp_path_factory.mktemp("smollm2"))(*args, code=0).json["path"])


def test_smollm2_is_served_on_lavapipe(harness, vulkan_build):
    software = load_recipe("vulkan-software")
    settings = [
        *("backend=vulkan", "expect.software_device=true"),
        *(f"run.env.{name}='{value}'" for name, value in software.run.env.items()),
    ]
    server = harness.verify("smollm2", settings=settings, code=0).json["server"]
    assert (server["offload"]["placement"], server["held_out"]["answered"]) == ("full", 20)


def test_every_case_passes_on_lavapipe(harness, vulkan_build, conda_forge):
    """Mesa needs some minutes to compile these kernels the first time. Mesa 22 crashes on one architecture."""
    (driver,) = conda_forge("mesa-lavapipe=26.2").glob("share/vulkan/icd.d/lvp_icd*.json")
    settings = ["witnesses.architecture_seconds=120", f"run.env.VK_DRIVER_FILES={driver}"]
    result = harness.verify("vulkan-software", "--deep", settings=settings, code=0)
    assert [result.check(name)["status"] for name in ("arithmetic", "architectures")] == ["confirmed"] * 2
    assert all(f"arithmetic-{case.name}-device.log" in result.json["files"] for case in FOR_SOFTWARE)
    assert_each_loss_is_found(harness.folder(result), ["architectures.observed.json"])


def test_smollm2s_logits_on_lavapipe(harness, smollm2, vulkan_build):
    flags = ("--model", smollm2, "--deep", "--set=witnesses.architecture_seconds=0")
    check = harness.verify("vulkan-software", *flags, code=0).check("arithmetic")
    assert check["status"] == "confirmed"
    assert "the model's logits differ by up to" in check["detail"]


@pytest.mark.parametrize("build", [5649, 7700])
def test_binaries_of_other_eras(harness, conda_forge, build, tmp_path):
    bin_dir = conda_forge(f"llama.cpp={build}=cpu*") / "bin"
    record = harness.verify("cpu", "--bin-dir", bin_dir, code=0).json
    assert (record["source"], record["run"]["reply"]) == (None, "READY")
    assert "libllama.so" in record["build"]["files"]
    assert record["offload"]["source"] == "trace"
    # These builds cannot log JSON, so a model that imitates their log leaves open which file was loaded.
    forged = harness.verify("cpu", "--bin-dir", bin_dir, "--model", models.forger(tmp_path / "forger.gguf"), code=4)
    assert (forged.json["offload"]["placement"], forged.check("model")["status"]) == ("none", "inconclusive")


def test_llama_cpps_own_tile_configuration_is_stored(harness):
    """Any x86-64 host can build for AMX. With GCC 12.2 uncorrected, the rows of the tiles are in no instruction."""
    if platform.machine() != "x86_64":
        pytest.skip("AMX is of x86-64")
    switches = ["NATIVE=OFF", *(f"{name}=ON" for name in ("AVX512", "AVX512_VNNI", "AMX_TILE", "AMX_INT8"))]
    built = harness("build", "cpu", *(f"--set=build.options.GGML_{each}" for each in switches), "--json", code=0)
    assert bytes([8, 8, 16, 16, 16, 16, 16, 16]) in Path(built.json["build"]["bin_dir"], "libggml-cpu.so").read_bytes()
