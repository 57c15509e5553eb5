import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.binding import binding_python, cpu_wheel, wheel_of  # noqa: F401
from tests.support.command import ROOT, Harness, lacking, need
from tests.support.images import podman_in
from tests.support.project import git
from tests.support.stand_ins import ask_for_no_arithmetic


def _built(recipe, tmp_path_factory):
    result = Harness(tmp_path_factory.mktemp(recipe))("build", recipe, "--set", "server={}", "--json")
    if result.code == 3:
        lacking(result.check("prerequisites")["detail"])
    assert result.code == 0, result.stderr
    return Path(result.json["build"]["bin_dir"])


@pytest.fixture(scope="session")
def cpu_build(tmp_path_factory):
    return _built("cpu", tmp_path_factory)


@pytest.fixture(scope="session")
def vulkan_build(tmp_path_factory):
    need("glslc")
    if not list(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*")):
        lacking("Mesa's lavapipe is not installed")
    return _built("vulkan", tmp_path_factory)


@pytest.fixture
def no_arithmetic(tmp_path):
    """It takes most of a run's time, and these tests are about something else."""
    ask_for_no_arithmetic(tmp_path)


@pytest.fixture(scope="session")
def source_tree(cpu_build):
    return (cpu_build.parent.parent / "source").resolve()


@pytest.fixture(scope="session")
def podman_store(tmp_path_factory):
    with podman_in(tmp_path_factory.mktemp("pod")) as podman:
        yield podman


@pytest.fixture
def podman(podman_store, monkeypatch):
    for name, value in podman_store.env.items():
        monkeypatch.setenv(name, value)
    return podman_store


@pytest.fixture(scope="session")
def conda_forge(tmp_path_factory):
    def install(*packages):
        prefix = tmp_path_factory.mktemp("conda") / "env"
        create = [need("micromamba"), "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        subprocess.run([*create, *packages], check=True)
        return prefix

    return install


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree as it would be committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for args in (["init"], ["add", "--all"], ["commit", "--message", "All files"]):
        git(folder, *args)
    return folder
