"""The oldest and the newest Python that the package supports, each from conda-forge."""

import os
import shutil
import subprocess

import pytest

from tests.support.command import ROOT, Harness

pytestmark = pytest.mark.long

# Debian 12 ships 3.11.2, whose tarfile has no extraction filters.
VERSIONS = ["3.11.2", "3.15"]


@pytest.fixture(scope="module", params=VERSIONS)
def python(request, conda_forge):
    program = conda_forge(f"python={request.param}") / "bin/python"
    assert subprocess.check_output([program, "--version"], text=True).startswith(f"Python {request.param}")
    return program


def test_a_pack_is_exported_and_verified(python, repository, runnable_project, tmp_path):
    subprocess.run([python, "-m", "venv", "env"], check=True)
    install = ["env/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", repository]
    subprocess.run(install, check=True)
    installed = Harness(tmp_path, (tmp_path / "env/bin/llama-harness",))
    here, there = ({"LLAMA_HARNESS_CACHE": str(tmp_path / name)} for name in ("here", "there"))

    built = installed("build", "cpu", *runnable_project.flags, "--export", "pack.tar.gz", "--json", env=here, code=0)
    result = installed.verify("cpu", "--pin", runnable_project.head, "--bin-dir", "pack.tar.gz", env=there, code=0)
    assert (result.json["build"]["pack"], result.json["build"]["files"]) == (
        built.json["id"],
        built.json["build"]["files"],
    )
    assert installed.audit(result) == ("sound", "pass")


def test_the_quick_tests_pass(python, repository, tmp_path):
    checkout = shutil.copytree(repository, tmp_path / "checkout")
    # The flags of an outer make, and the state of this pytest, must not reach the inner ones.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST_"))}
    subprocess.run(["make", "test", f"PYTHON={python}", "ARGS="], cwd=checkout, env=env, check=True)
