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

USERS_TESTS = """\
import socket
import openai, pytest
import harness

RECIPE = {"source": "default", "backend": "cpu", "model": "canary", "server": {"command": "llama-server -t 1 -c 4096"}}


def ask(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    messages = [{"role": "user", "content": "Hello"}]
    return client.chat.completions.create(model="any", messages=messages, temperature=0).choices[0].message.content


def test_the_fixture(llama_server):
    assert ask(llama_server) == "READY"
    assert harness.check_server(llama_server, no_placement=True).verdict == "pass"


def test_the_context_manager_and_the_gate(tmp_path):
    (matrix := tmp_path / "matrix.yaml").write_text(
        "include: [{recipe: cpu, model: canary, set: ['server.command=llama-server -t 1 -c 4096']}]"
    )
    assert harness.gate(matrix, logs=tmp_path).verdict == "fail"
    with harness.serve(RECIPE, logs=tmp_path) as url:
        assert ask(url) == "READY"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    assert harness.gate(matrix, logs=tmp_path).verdict == "pass"

    (served,) = tmp_path.glob("*/record.json")
    failed = harness.verify(RECIPE | {"expect": {"reply": "Paris"}})
    assert tuple(harness.diff(served, failed)[0].model_dump().values()) == ("verdict", "pass", "fail")
"""


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_installed_elsewhere_it_verifies(repository, cpu_build, tmp_path, origin):
    target = f"git+{repository.as_uri()}"
    if origin == "wheel":
        subprocess.run([sys.executable, *PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository], check=True)
        (target,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    packages = ["--constraint", ROOT / "constraints.txt", target, "pytest", "openai"]
    subprocess.run(["env/bin/python", *PIP, "install", *packages], check=True)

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

    (tmp_path / "test_app.py").write_text(USERS_TESTS)
    subprocess.run(["env/bin/pytest", "test_app.py"], env=env, check=True)

    (package,) = tmp_path.glob("env/lib/*/site-packages/harness")
    installed = {str(path.relative_to(package)) for path in package.rglob("*") if path.is_file()}
    shipped = {name.removeprefix("harness/") for name in git(repository, "ls-files", "harness", "recipes").split()}
    assert {
        name for name in installed if not name.endswith((".pyc", ".so")) and not name.startswith("project/")
    } == shipped
