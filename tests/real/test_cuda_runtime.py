"""llama.cpp's real CUDA backend on a stand-in runtime. No kernel runs, so only the reply fails."""

import os
import platform
import subprocess

import pytest

from harness.features.arithmetic.checks.plan import Design
from harness.features.arithmetic.generated import write_generated
from harness.system import cache
from tests.support import runtimes
from tests.support.command import COMMAND, Harness, lacking, need

pytestmark = [pytest.mark.real, pytest.mark.skipif(platform.machine() != "x86_64", reason="the package is for x86-64")]

PACKAGES = ["llama.cpp=7880=cuda129*", "libstdcxx", "libgcc", "libgomp"]
HEADERS = ["cuda-cudart-dev_linux-64=12.9", "cuda-crt-dev_linux-64=12.9"]


@pytest.fixture(scope="module")
def prefix():
    folder = cache.folder("tests") / "llama.cpp-7880-cuda"
    if not list(folder.glob("targets/*/include/crt")):
        create = [need("micromamba"), "create", "--quiet", "--yes", "--no-deps", "--channel", "conda-forge"]
        env = {**os.environ, "CONDA_OVERRIDE_CUDA": "12.9"}
        subprocess.run([*create, "--prefix", folder, *PACKAGES, *HEADERS], env=env, check=True)
    return folder


@pytest.fixture(scope="module")
def libraries(prefix, tmp_path_factory):
    return runtimes.build_cuda(prefix, tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def cuda(prefix, libraries, tmp_path):
    if subprocess.run([need("unshare"), "-rm", "true"], check=False).returncode:
        lacking("user namespaces are switched off")
    (tmp_path / "state").mkdir()

    def verify(*args, cards="card", nvml="", settings=(), launcher=(), code=1):
        harness = Harness(tmp_path, (*runtimes.with_device_node(tmp_path / "dev", "nvidiactl"), *launcher, *COMMAND))
        env = {"LD_LIBRARY_PATH": str(libraries), "STAND_IN_STATE": str(tmp_path / "state")}
        env |= {"STAND_IN_CARDS": cards, "STAND_IN_NVML": nvml}
        settings = ["run.env.GGML_CUDA_DISABLE_GRAPHS=1", *settings]
        result = harness.verify("cuda", "--bin-dir", prefix / "bin", *args, settings=settings, env=env, code=code)
        assert Harness(tmp_path).audit(result) == ("sound", "fail")
        return result

    return verify


def statuses(result, *names):
    return [result.check(name)["status"] for name in names]


def holders(result):
    return [device["name"] for device in result.json["offload"]["devices"]]


def test_one_card_holds_the_model_and_the_stand_in_still_fails(cuda):
    result = cuda()
    assert statuses(result, "placement", "trace", "operations", "reply") == ["pass", "confirmed", "confirmed", "fail"]
    assert (holders(result), result.failure["class"]) == (["CUDA0"], "output")
    assert result.json["host"]["gpus"][0]["architecture"] == "9.0"
    assert statuses(result, "driver") == ["confirmed"]


@pytest.mark.parametrize(
    ("args", "names"),
    [("[]", ["CUDA0", "CUDA1"]), ("[-sm, row]", ["CUDA0", "CUDA1"]), ("[-sm, none, -mg, 1]", ["CUDA1"])],
)
def test_two_cards_in_each_split_mode(cuda, args, names):
    result = cuda(cards="card,card", settings=[f"run.args={args}"])
    assert (statuses(result, "placement", "driver"), holders(result)) == (["pass", "confirmed"], names)


def test_the_canary_runs_on_each_of_eight_cards(cuda):
    result = cuda(cards=",".join(["card"] * 8))
    assert result.failure["summary"].startswith("on CUDA0 (Stand-in card) alone")
    assert result.failure["summary"].endswith(f"also fails on {', '.join(f'CUDA{n}' for n in range(1, 8))}")


def test_an_integrated_gpu(cuda):
    alone = cuda(cards="integrated")
    assert (holders(alone), statuses(alone, "placement")) == (["CUDA0"], ["pass"])


@pytest.mark.parametrize("args", ["[]", "[--no-mmap]"])
def test_rows_that_the_backend_pads(cuda, harness, tmp_path, args):
    """CUDA pads a quantized matrix whose rows are not a multiple of 512 values."""
    write_generated(tmp_path / "padded.gguf", Design(("Q8_0", "Q4_0"), width=576, hidden=288))
    result = cuda("--model", "padded.gguf", settings=[f"run.args={args}"])
    assert statuses(result, "placement", "trace") == ["pass", "confirmed"]
    harness("explain", harness.folder(result) / "run.log", "--expect", "full", "--backend", "cuda", code=0)


@pytest.mark.parametrize(
    ("setting", "class_", "placement"),
    [
        ("run.env.CUDA_VISIBLE_DEVICES=-1", "device", "none"),
        ("run.args=[-dev, none]", "placement", "none"),
        ("run.gpu_layers=1", "placement", "partial"),
        ("run.args=[-ot, blk.1.ffn_down=CPU]", "placement", "partial"),
        ("run.args=[-nkvo]", "placement", "full"),
    ],
)
def test_false_passes(cuda, setting, class_, placement):
    result = cuda(settings=[setting])
    assert (result.failure["class"], result.json["offload"]["placement"]) == (class_, placement)


@pytest.mark.parametrize(("fault", "status"), [("empty", "contradicted"), ("wsl", "confirmed")])
def test_what_nvml_says(cuda, fault, status):
    assert statuses(cuda(nvml=fault), "driver") == [status]


def test_in_a_container_nvml_has_the_hosts_process_ids(cuda):
    check = cuda(nvml="container", launcher=["unshare", "--pid", "--fork", "--mount-proc"]).check("driver")
    assert (check["status"], "container" in check["detail"]) == ("unavailable", True)
