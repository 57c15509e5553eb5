"""A release, from the installed package in an empty folder: a patched portable pack, an image, a zip and a wheel."""

import difflib
import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.command import TAR_FILTER, Harness, need

pytestmark = pytest.mark.long

RECIPE = """
source: {pin: default, patches: [banner.patch]}
backend: cpu
build:
  targets: [llama-server]
  backends: [cpu-variants]
  options: {GGML_OPENMP: OFF, LLAMA_OPENSSL: OFF}
expect: {libraries: [], max_glibc: 2.40}
"""
MATRIX = """
include:
  - {recipe: ours.yaml, artifact: {bin_dir: ours.tar.gz}}
  - {recipe: ours.yaml, artifact: {bin_dir: ours.tar.gz}, name: old-cpu, set: [run.emulate=Nehalem]}
  - {recipe: cpu, artifact: {image: localhost/ours}}
  - {recipe: cpu, artifact: {bin_dir: theirs.zip}}
  - {recipe: cpu, artifact: {wheel: dist/%s}}
"""
CROSS = [
    "CMAKE_SYSTEM_NAME=Linux",
    "CMAKE_SYSTEM_PROCESSOR=aarch64",
    "CMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
    "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    *("GGML_NATIVE=OFF", "LLAMA_OPENSSL=OFF", "CMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG"),
]


def write_patch(tree, name="common/build-info.cpp.in"):
    old = (tree / name).read_text()
    lines = (text.splitlines(True) for text in (old, old.replace('"built with %s', '"built with patched %s')))
    Path("banner.patch").write_text("".join(difflib.unified_diff(*lines, f"a/{name}", f"b/{name}")))


@pytest.fixture
def installed(repository, tmp_path, tmp_path_factory):
    venv = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "-q", "-c", repository / "constraints.txt", repository], check=True)
    return Harness(tmp_path, (venv / "bin/llama-harness",))


def test_a_release_is_built_verified_gated_and_signed(installed, podman, source_tree, cpu_build, tmp_path):
    harness = installed
    need("qemu-x86_64")
    write_patch(source_tree)
    Path("ours.yaml").write_text(RECIPE)
    built = harness("build", "ours.yaml", "--export", "ours.tar.gz", "--json", code=0).json
    digest = hashlib.sha256(Path("ours.tar.gz").read_bytes()).hexdigest()
    assert built["artifact"]["sha256"] == digest
    with tarfile.open("ours.tar.gz") as pack:
        assert set(pack.getnames()) & {"LICENSE", "bin/llama-server", "bin/llama-cli"} == {
            "LICENSE",
            "bin/llama-server",
        }
        pack.extractall("unpacked", **TAR_FILTER)
    podman.image("localhost/ours", tmp_path / "unpacked/bin")
    shutil.make_archive("theirs", "zip", cpu_build.parent, "bin")
    wheel = harness("build", "cpu", "--set=build.wheel=true", "--export", "dist", "--json", code=0).json["artifact"]
    Path("release.yaml").write_text(MATRIX % wheel["name"])

    native = harness.verify("ours.yaml", "--bin-dir", "ours.tar.gz", code=0)
    assert native.json["artifact"]["declared"]["compiler"].startswith("patched")
    harness("matrix", "release.yaml", "--only", "old-cpu", code=0)
    for flags in (["--image", "localhost/ours"], ["--bin-dir", "theirs.zip"], ["--wheel", f"dist/{wheel['name']}"]):
        harness.verify(*flags, code=0)
    old = harness.verify("--logs", "other", settings=["run.emulate=Nehalem"], code=1)
    assert old.failure["class"] == "runtime-environment"

    subprocess.run([need("openssl"), "genpkey", "-algorithm", "ed25519", "-out", "key.pem"], check=True)
    subprocess.run(["openssl", "pkey", "-in", "key.pem", "-pubout", "-out", "key.pub"], check=True)
    harness("attest", *tmp_path.glob("logs/2*"), "--key", "key.pem", code=0)
    gate, audit = (
        ("gate", "release.yaml", "--trust", "key.pub"),
        ("audit", harness.folder(native), "--trust", "key.pub"),
    )
    harness(*gate, code=0)
    harness(*audit, "--artifact", "ours.tar.gz", code=0)

    changed = bytearray(Path("ours.tar.gz").read_bytes())
    changed[len(changed) // 2] ^= 1
    Path("ours.tar.gz").write_bytes(changed)
    cells = json.loads(harness(*gate, "--json", code=1).stdout)["cells"]
    assert [each["status"] for each in cells] == ["missing", "missing", "pass", "pass", "pass"]
    harness(*audit, "--artifact", "ours.tar.gz", code=1)


def test_a_cross_build_for_aarch64(harness):
    need("aarch64-linux-gnu-g++"), need("qemu-aarch64")
    settings = [f"build.options.{each}" for each in CROSS]
    assert "run.emulate" in harness.verify(settings=settings, code=1).failure["hint"]
    record = harness.verify(settings=[*settings, "run.emulate=cortex-a72"], code=0).json
    assert (record["build"]["needs"]["machine"], record["run"]["timings"]) == ("aarch64", {})
    assert "NEON" in record["build"]["cpu_features"]["ggml-cpu"]
