"""The harness as a stranger installs it: in a new environment, away from the checkout."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.command import ROOT
from tests.support.project import git

pytestmark = pytest.mark.real

PIP = ["-m", "pip", "--quiet"]


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_installed_elsewhere_it_verifies(repository, cpu_build, tmp_path, origin):
    target = f"git+{repository.as_uri()}"
    if origin == "wheel":
        subprocess.run([sys.executable, *PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository], check=True)
        (target,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run(["env/bin/python", *PIP, "install", "--constraint", ROOT / "constraints.txt", target], check=True)

    # As after pipx: the environment is not activated, so its cmake and ninja are not on the PATH.
    path = [folder for folder in os.get_exec_path() if not folder.startswith(str(ROOT))]
    env = os.environ | {"PATH": os.pathsep.join(path), "PYTHONPATH": ""}

    def run(*args):
        return json.loads(subprocess.check_output(["env/bin/llama-harness", *args, "--json"], env=env))

    record = run("verify")
    assert (record["verdict"], record["build"]["bin_dir"]) == ("pass", str(cpu_build))
    assert run("doctor", "cpu")["recipes"][0]["can_build"]
    assert len(run("matrix", "--list")["cells"]) == 12
    run("report", "--output", "report.html")
    assert record["id"] in (tmp_path / "report.html").read_text()

    (package,) = tmp_path.glob("env/lib/*/site-packages/harness")
    installed = {str(path.relative_to(package)) for path in package.rglob("*") if path.is_file()}
    shipped = {name.removeprefix("harness/") for name in git(repository, "ls-files", "harness", "recipes").split()}
    assert {
        name for name in installed if not name.endswith((".pyc", ".so")) and not name.startswith("project/")
    } == shipped
