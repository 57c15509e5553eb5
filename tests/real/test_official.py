"""The images, the archives and the single program that llama.cpp publishes."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import official
from tests.support.command import ONE_SPEED_TEST

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def for_images(source_tree, tmp_path_factory):
    script = "\n".join(text for _, text in official.stages(source_tree)["build"])
    built = official.build(source_tree, script) / "build/bin"
    return shutil.copytree(built, tmp_path_factory.mktemp("images") / "bin", symlinks=True)


@pytest.fixture(scope="module")
def released(source_tree, tmp_path_factory):
    """A folder with build/bin as the release has it."""
    built = official.build(source_tree, official.release_step(source_tree, "ubuntu-cpu", "Build"))
    shutil.copytree(built / "build/bin", (folder := tmp_path_factory.mktemp("release")) / "build/bin", symlinks=True)
    shutil.copy(source_tree / "LICENSE", folder)
    return folder


@pytest.fixture
def bin_dir(released, tmp_path):
    shutil.copytree(released, tmp_path, symlinks=True, dirs_exist_ok=True)
    return tmp_path / "build/bin"


def pack(tree, job, step="Pack artifacts"):
    before = set(Path().glob("*.tar.gz"))
    script = official.release_step(tree, job, step).replace("/usr/local/cuda/lib64", "toolkit")
    subprocess.run(["bash", "-ec", script], check=True, capture_output=True)
    (made,) = set(Path().glob("*.tar.gz")) - before
    return made


def library(path, source, *more):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", f"-Wl,-soname,{path.name},-rpath,$ORIGIN", "-o", path]
    subprocess.run([*command, *more], input=source.encode(), check=True)


@pytest.mark.parametrize(("stage", "program"), [("server", "server"), ("light", "cli"), ("full", "cli")])
def test_an_image(harness, podman, source_tree, for_images, tmp_path, stage, program):
    name = official.image(podman, source_tree, for_images, stage, tmp_path)
    result = harness.verify("--image", name, settings=["server={}"], code=0)
    assert (result.json["run"]["argv"][0], result.check("trace")["status"]) == (f"/app/llama-{program}", "confirmed")
    assert harness.audit(result) == ("sound", "pass")


def test_the_archive(harness, source_tree, bin_dir):
    assert harness.audit(harness.verify("--bin-dir", pack(source_tree, "ubuntu-cpu"), code=0)) == ("sound", "pass")


def test_the_cuda_archive_needs_its_runtime(harness, source_tree, bin_dir):
    """Stand-ins take the place of the backend and of NVIDIA's libraries. Once it loads, it finds no device."""
    (toolkit := Path("toolkit")).mkdir()
    for name in ("cudart", "cublas", "cublasLt"):
        library(toolkit / f"lib{name}.so.12", f"void *{name}(void) {{ return 0; }}")
    backend = "void *cudart(void); void *ggml_backend_init(void) { return cudart(); }"
    library(bin_dir / "libggml-cuda.so", backend, toolkit / "libcudart.so.12")
    programs, runtime = pack(source_tree, "ubuntu-cuda"), pack(source_tree, "ubuntu-cuda", "Pack CUDA runtime")

    alone = harness.verify("cuda", "--bin-dir", programs, code=1)
    assert (alone.failure["class"], "second archive" in alone.failure["hint"]) == ("runtime-environment", True)
    assert alone.failure["summary"].startswith("libggml-cuda.so does not load: libcudart.so.12")
    assert harness.audit(alone) == ("sound", "fail")
    both = harness.verify("cuda", "--bin-dir", programs, "--bin-dir", runtime, code=1)
    assert (both.failure["class"], both.check("libraries")["status"]) == ("device", "pass")


def test_a_variant_that_does_not_load_fails_although_another_takes_its_place(harness, bin_dir):
    library(bin_dir / "libggml-cpu-x64.so", "int gone(void); int ggml_backend_score(void) { return gone(); }")
    summary = harness.verify("--bin-dir", bin_dir, code=1).failure["summary"]
    assert summary == "libggml-cpu-x64.so does not load: undefined symbol: gone"


def test_the_single_program(harness, bin_dir, canary):
    assert harness.verify("--bin-dir", bin_dir / "llama", code=0).json["run"]["argv"][1] == "cli"
    for path in bin_dir.glob("llama-*"):
        path.unlink()
    archive = shutil.make_archive("llama", "tar", bin_dir)
    result = harness.verify("--bin-dir", archive, ONE_SPEED_TEST, settings=["server={}"], code=0)
    assert [result.json[part]["argv"][1] for part in ("run", "server")] == ["cli", "serve"]
    assert result.json["bench"]["rows"][0]["tokens_per_second"]
    assert harness.audit(result) == ("sound", "pass")
