"""Bundles: wheels for other platforms, and an installation without a network."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from harness.bundles.wheels import target_for, wheels_for
from tests.support.command import Harness, lacking, need, need_linux

pytestmark = pytest.mark.real

FEW = ("pydantic", "google-re2", "pexpect", "gguf", "securesystemslib", "platformdirs", "webencodings")


@pytest.mark.parametrize("platform", ["macos-arm64", "linux-aarch64"])
def test_every_dependency_has_a_wheel(platform, tmp_path):
    names = [path.name for path in wheels_for(target_for(platform, "3.12"), {}, tmp_path)]
    assert any(name.startswith("google_re2") for name in names)
    assert not [name for name in names if name.endswith("x86_64.whl")]


def offline(tmp_path, python):
    """Run ./b.pyz in a network namespace without a route, with an empty cache."""
    need_linux("only Linux has network namespaces")
    if subprocess.run([need("unshare"), "-rn", "true"], check=False).returncode:
        lacking("user namespaces are switched off")
    (tmp_path / "there").mkdir()
    launch = ["unshare", "-rn", "sh", "-c", '"$0" link set lo up && exec "$@"', need("ip")]
    return Harness(tmp_path / "there", (*launch, "env", "LLAMA_HARNESS_CACHE=cache", python, tmp_path / "b.pyz"))


@pytest.mark.usefixtures("no_arithmetic")
def test_without_a_network_and_with_a_damaged_part(harness, runnable_project, canary, tmp_path):
    model = shutil.copy(canary, tmp_path / "m.gguf")
    harness("bundle", "cpu", *runnable_project.flags, "--model", model, "--with-models", "--output", "b.pyz", code=0)
    shutil.rmtree(runnable_project.path)
    model.unlink()
    there = offline(tmp_path, f"{sys.base_prefix}/bin/python3")
    record = there.verify(code=0).json
    assert (record["source"]["commit"], record["model"]["filename"]) == (runnable_project.head, "m.gguf")

    shutil.move(tmp_path / "b.pyz", tmp_path / "good.pyz")
    with zipfile.ZipFile(tmp_path / "good.pyz") as good, zipfile.ZipFile(tmp_path / "b.pyz", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, good.read(name) + (b"#" if name == "recipes/cpu.yaml" else b""))
    next(there.cwd.glob("*/recipes/cpu.yaml")).write_text("edited")
    assert "recipes/cpu.yaml does not have its hash" in there("verify", code=2).stderr


@pytest.mark.long
def test_the_real_source_and_a_few_wheels_stay_under_60_mib(harness, cpu_build, tmp_path):
    listed = subprocess.check_output([sys.executable, "-m", "pip", "list"], text=True).splitlines()
    (tmp_path / "have.txt").write_text("\r\n".join(line for line in listed if not line.startswith(FEW)))
    made = harness("bundle", "cpu", "cuda", "--have", "have.txt", "--output", "b.pyz", "--json", code=0).json
    assert made["bytes"] < 60 << 20
    assert not [name for name in made["files"] if name.startswith("wheels/numpy")]
    ccache = subprocess.check_output([need("ccache"), "--get-config", "cache_dir"], text=True).strip()
    found = offline(tmp_path, sys.executable)("self-test", "cpu", "--json", env={"CCACHE_DIR": ccache}, code=0)
    assert (tmp_path / "there" / found.json["archive"]).is_file()


@pytest.mark.long
def test_the_records_of_a_bundled_matrix_count_for_that_matrix(harness, runnable_project, stand_ins, canary, tmp_path):
    shutil.copy(canary, "m.gguf")
    shutil.make_archive("shipped", "tar", stand_ins.bin_dir.parent, "bin")
    (tmp_path / "all.yaml").write_text(
        f"{{recipes: cpu, pins: {runnable_project.head}, models: m.gguf, source: {runnable_project.path}, "
        "include: [{recipe: cpu, artifact: {bin_dir: shipped.tar}}], rules: [{set: witnesses.arithmetic=off}]}"
    )
    harness("bundle", "all.yaml", "--with-models", "--output", "b.pyz", code=0)
    offline(tmp_path, f"{sys.base_prefix}/bin/python3")("matrix", code=0)
    assert len(harness("gate", "all.yaml", "--logs", "there/logs", "--json", code=0).json["cells"]) == 2
