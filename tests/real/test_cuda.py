"""A real CUDA build, which needs no GPU. It leaves out flash attention, whose kernels take long to compile."""

import ctypes
import os
import platform
import subprocess

import pytest

from harness.system import cache
from tests.support.command import Harness, need

pytestmark = [pytest.mark.long, pytest.mark.skipif(platform.system() != "Linux", reason="CUDA builds only on Linux")]

TOOLKIT = [
    *("cuda-version=13.0", "cuda-nvcc-tools", "cuda-nvcc-impl", "cuda-cudart-dev", "libcublas-dev"),
    *("cuda-driver-dev", "cuda-cuobjdump"),
]
NVML = "cuda-nvml-dev=13.1.115"  # conda-forge has none for 13.0
HOPPER = ["build.options.CMAKE_CUDA_ARCHITECTURES=90", "build.options.GGML_CUDA_FA=OFF"]


@pytest.fixture(scope="module")
def toolkit():
    """Its path is part of the build's identity, so it lives in the cache, and the build is reused."""
    prefix = cache.folder("tests") / "cuda-13.0"
    if not list(prefix.glob("targets/*/include/nvml.h")):
        flags = ["--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        env = {**os.environ, "CONDA_OVERRIDE_CUDA": "13.0"}
        subprocess.run([need("micromamba"), "create", *flags, *TOOLKIT], env=env, check=True)
        subprocess.run([need("micromamba"), "install", *flags, "--no-deps", NVML], env=env, check=True)
    return prefix


@pytest.fixture(scope="module")
def cuda_build(toolkit, tmp_path_factory):
    harness = Harness(tmp_path_factory.mktemp("cuda"))
    flags = [f"--set={each}" for each in HOPPER]
    return harness("build", "cuda", *flags, "--json", env={"CUDA_PATH": str(toolkit)}, code=0).json["build"]


def verify(harness, toolkit, **env):
    result = harness.verify("cuda", settings=HOPPER, env={"CUDA_PATH": str(toolkit), **env}, code=1)
    assert result.json["build"]["reused"]
    return result


def test_the_record_has_the_architectures_of_the_binary(cuda_build):
    assert {"sm_90", "compute_90"} <= set(cuda_build["architectures"])


def test_the_stub_driver(harness, toolkit, cuda_build, tmp_path):
    (tmp_path / "stub").mkdir()
    (tmp_path / "stub/libcuda.so.1").symlink_to(next(toolkit.glob("targets/*/lib/stubs/libcuda.so")))
    result = verify(harness, toolkit, LD_LIBRARY_PATH=str(tmp_path / "stub"))
    assert result.check("run")["status"] == "pass"  # llama.cpp falls back to the CPU, and exits 0
    assert result.failure["class"] == "device"


def test_no_driver_library(harness, toolkit, cuda_build):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        assert verify(harness, toolkit).failure["class"] == "runtime-environment"
    else:
        pytest.skip("this host has NVIDIA's driver")
