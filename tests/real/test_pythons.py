"""Each Python that the package supports, from conda-forge."""

import os
import shutil
import subprocess

import pytest

from tests.support.command import Harness

pytestmark = pytest.mark.long

# Debian 12 ships 3.11.2, whose tarfile has no extraction filters.
VERSIONS = ["3.11.2", "3.12", "3.13", "3.14", "3.15"]
# The flags of an outer make, and the state of this pytest, must not reach the inner ones.
ENV = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST_"))}
LARGEST_MB = 400


@pytest.fixture(scope="module", params=VERSIONS)
def python(request, conda_forge):
    program = conda_forge(f"python={request.param}") / "bin/python"
    assert subprocess.check_output([program, "--version"], text=True).startswith(f"Python {request.param}")
    return program


@pytest.fixture
def make(python, repository, tmp_path):
    checkout = shutil.copytree(repository, tmp_path / "checkout")
    return lambda target: subprocess.run(
        ["make", target, f"PYTHON={python}", "ARGS="], cwd=checkout, env=ENV, check=True
    )


def test_make_verify(make, cpu_build, tmp_path):
    make("verify")
    subprocess.run(["checkout/.venv/bin/pip", "install", "--quiet", "pytest"], check=True)
    assert int(subprocess.check_output(["du", "-sm", "checkout/.venv"]).split()[0]) <= LARGEST_MB


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_harness_verifies_a_pack(python, repository, cpu_build, tmp_path, origin):
    subprocess.run([python, "-m", "venv", "env"], check=True)
    pip, target = ["env/bin/pip", "--quiet"], f"git+{repository.as_uri()}"
    if origin == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", repository], check=True)
        (target,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-compile", target], check=True)
    installed = Harness(tmp_path, (tmp_path / "env/bin/llama-harness",))

    built = installed("build", "cpu", "--export", "pack.tar.gz", "--json", code=0).json
    result = installed.verify("--bin-dir", "pack.tar.gz", env={"LLAMA_HARNESS_CACHE": str(tmp_path / "there")}, code=0)
    assert (result.json["build"]["pack"], result.json["build"]["files"]) == (built["id"], built["build"]["files"])
    assert installed.audit(result) == ("sound", "pass")


@pytest.mark.parametrize("python", [VERSIONS[0], VERSIONS[-1]], indirect=True)
def test_the_quick_tests_pass(make):
    make("test")
