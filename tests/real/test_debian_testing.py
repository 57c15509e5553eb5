"""Debian testing: its llama.cpp v0.7.0, its HIP backend on a stand-in runtime, and a build with its ROCm."""

from pathlib import Path

import pytest

from tests.support import runtimes
from tests.support.command import COMMAND, Harness
from tests.support.debian import debian, inside

pytestmark = pytest.mark.long

PACKAGES = [
    *("llama.cpp-tools", "llama.cpp-tools-extra", "libggml0-backend-hip", "libggml0-backend-vulkan"),
    *("mesa-vulkan-drivers", "hipcc", "libhipblas-dev", "librocblas-dev", "build-essential", "git", "python3"),
]
TARGET = "--set=build.options.GPU_TARGETS=gfx1030"


@pytest.fixture(scope="module")
def root():
    return debian("forky", *PACKAGES)


@pytest.fixture
def launcher(root, tmp_path):
    return inside(root, tmp_path)


@pytest.fixture
def harness(launcher, tmp_path):
    return Harness(tmp_path, (*launcher, *COMMAND))


@pytest.fixture
def on_hip(root, launcher, harness, tmp_path):
    runtime = runtimes.build_hip(next(root.glob("usr/lib/**/libggml-hip.so")), tmp_path / "runtime", launcher)

    def run(command, cards, *args, code):
        settings = [f"LD_PRELOAD={runtime}", f"STAND_IN_CARDS='{cards}'", "GGML_CUDA_DISABLE_GRAPHS=1"]
        settings += ["GGML_CUDA_ALLREDUCE=none"]
        return harness(command, "hip", *(f"--set=run.env.{each}" for each in settings), *args, "--json", code=code)

    return run


@pytest.mark.parametrize("recipe", ["cpu", "vulkan-software"])
def test_v0_7_0(harness, recipe):
    """With cooperative matrices, this release computes wrongly on Mesa 26.1's lavapipe."""
    settings = ["run.env.GGML_VK_DISABLE_COOPMAT=1"]
    assert (
        harness.verify(recipe, "--bin-dir", "/usr/bin", settings=settings, code=0).check("trace")["status"]
        == "confirmed"
    )


def test_binaries_with_several_backends_blame_the_recipes(harness):
    for more in ([], ["run.env.GGML_VK_VISIBLE_DEVICES=0", "expect.software_device=true"]):
        failure = harness.verify("hip", "--bin-dir", "/usr/bin", settings=more, code=1).failure
        assert (failure["class"], "ROCm" in failure["summary"], "vulkaninfo" in failure["hint"]) == (
            "device",
            True,
            False,
        )


@pytest.mark.parametrize(
    ("cards", "args", "count"),
    [("card", "[]", 1), ("card,card", "[]", 2), ("card,card", "[-sm, tensor]", 2), ("card,integrated", "[]", 1)],
)
def test_the_hip_backend_on_stand_in_cards(on_hip, cards, args, count):
    result = on_hip("verify", cards, "--bin-dir=/usr/bin", f"--set=run.args={args}", code=1)
    assert [each["name"] for each in result.json["offload"]["devices"]] == [f"ROCm{n}" for n in range(count)]
    assert (result.check("placement")["status"], result.failure["class"]) == ("pass", "output")


def test_doctor_ignores_an_integrated_gpu_beside_a_card(on_hip):
    (found,) = on_hip("doctor", "card,integrated", TARGET, code=0).json["recipes"]
    assert [each["detail"] for each in found["findings"] if each["needed_to"] == "run"] == ["Stand-in card"]


def test_a_failed_probe_shows_the_compilers_own_error(harness):
    said = harness("doctor", "hip", TARGET, "--set=build.env.ROCM_PATH=/usr", code=3).stdout
    assert "cannot find ROCm device library" in said


def test_hip_compiles_links_and_places_a_model(harness, launcher, tmp_path):
    """With less optimisation and without flash attention this takes under an hour on one core."""
    quicker = ["GGML_CUDA_FA=OFF", "CMAKE_HIP_FLAGS_RELEASE=-O1 -DNDEBUG", "CMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG"]
    built = harness("build", "hip", TARGET, *(f"--set=build.options.{each}" for each in quicker), "--json", code=0)
    bin_dir = Path(built.json["build"]["bin_dir"])
    runtime = runtimes.build_hip(bin_dir / "libggml-hip.so", tmp_path / "runtime", launcher)
    env = [
        f"LD_PRELOAD={runtime}",
        "STAND_IN_CARDS='card,card'",
        "GGML_CUDA_DISABLE_GRAPHS=1",
        "GGML_CUDA_ALLREDUCE=none",
    ]
    result = harness.verify("hip", "--bin-dir", bin_dir, settings=[f"run.env.{each}" for each in env], code=1)
    assert [each["name"] for each in result.json["offload"]["devices"]] == ["ROCm0", "ROCm1"]
    assert (result.check("placement")["status"], result.failure["class"]) == ("pass", "output")
