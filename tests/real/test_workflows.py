"""The CI files: checked by the real linters, and their commands run."""

import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.command import ROOT, need
from tests.support.debian import debian, inside
from tests.support.records import read
from tests.support.stand_ins import ask_for_no_arithmetic

pytestmark = pytest.mark.real

ACTION = ROOT / ".github/actions/llama-harness/action.yml"
WORKFLOWS = sorted(ROOT.glob(".github/workflows/*.yml"))


def against_schema(name, *paths):
    subprocess.run([sys.executable, "-m", "check_jsonschema", f"--builtin-schema=vendor.{name}", *paths], check=True)


def test_actionlint_and_the_schemas(harness, tmp_path):
    subprocess.run([need("actionlint"), *WORKFLOWS], cwd=ROOT, check=True)
    against_schema("github-actions", ACTION)
    (tmp_path / "child.yml").write_text(harness("matrix", "--emit", "gitlab", "--pin", "default", code=0).stdout)
    against_schema("gitlab-ci", ROOT / ".gitlab-ci.yml", tmp_path / "child.yml")


def test_permissions_are_least_and_no_expression_reaches_a_shell():
    for path in WORKFLOWS:
        assert yaml.safe_load(path.read_text())["permissions"] == {"contents": "read"}
    assert not [step for step in steps().values() if "${{" in step.get("run", "")]


def steps():
    jobs = yaml.safe_load((ROOT / ".github/workflows/cells.yml").read_text())["jobs"].values()
    found = [*yaml.safe_load(ACTION.read_text())["runs"]["steps"], *(step for job in jobs for step in job["steps"])]
    return {step.get("name"): step for step in found}


@pytest.fixture
def shell(tmp_path, cpu_build):
    """A runner with the harness installed."""
    (tmp_path / "m.yaml").write_text("recipes: [cpu]")
    runner = {name: str(tmp_path / name) for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
    runner |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "RUNNER_TEMP": str(tmp_path)}

    def run(script, **env):
        env = {**os.environ, **runner, "MATRIX": "m.yaml", "PIN": "default", "AT": "", **env}
        return subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=env, check=False).returncode

    return run


def test_the_github_steps_from_plan_to_gate(shell, tmp_path):
    script = {name: step.get("run") for name, step in steps().items()}
    key = subprocess.check_output([need("openssl"), "genpkey", "-algorithm", "ed25519"], text=True)
    public = subprocess.check_output(["openssl", "pkey", "-pubout"], input=key, text=True)
    assert shell(script["Resolve the cells"]) == 0
    (job,) = yaml.safe_load((tmp_path / "GITHUB_OUTPUT").read_text().removeprefix("jobs="))["include"]
    assert shell(script["Run the cell"], CELL=job["id"], BUILD_ONLY="--build-only") == 0
    assert shell(script["Gate"], TRUSTED="") == 1
    assert shell(script["Run the cell"], CELL=job["id"], BUILD_ONLY="") == 0
    assert (shell(script["Gate"], TRUSTED=""), shell(script["Gate"], TRUSTED=public)) == (0, 1)
    assert [shell(script[name], KEY=key) for name in ("Sign the records", "Summarise", "Report")] == [0, 0, 0]
    assert shell(script["Gate"], TRUSTED=public) == 0
    assert "Gate: PASS" in (tmp_path / "GITHUB_STEP_SUMMARY").read_text()


def test_the_gitlab_jobs_from_plan_to_gate(shell, tmp_path):
    assert shell(yaml.safe_load((ROOT / ".gitlab-ci.yml").read_text())["plan"]["script"][-1]) == 0
    pipeline = yaml.safe_load((tmp_path / "cells.yml").read_text())
    statuses = [shell("\n".join(pipeline[job]["script"])) for job in ("gate", "cpu@default", "gate")]
    assert statuses == [1, 0, 0]
    assert (tmp_path / "report.xml").exists()


def test_a_gpu_job_gets_its_gpus_its_time_and_no_foreign_image(harness, tmp_path):
    rules = "[{recipe: cuda, labels: [gpu], image: 'nvidia/cuda:13'}, {recipe: metal, labels: [mac]}]"
    (tmp_path / "m.yaml").write_text(f"recipes: [cuda, metal]\nrules: {rules}")
    cuda, metal = harness("matrix", "m.yaml", "--emit", "github", code=0).json["include"]
    assert (cuda["container"]["options"], metal["container"], metal["prepare"]) == ("--gpus all", "", "")
    pipeline = yaml.safe_load(harness("matrix", "m.yaml", "--emit", "gitlab", code=0).stdout)
    assert ("default" in pipeline, "image" in pipeline["metal@own"]) == (False, False)
    assert (pipeline["cuda@own"]["timeout"], cuda["timeout"]) == ("480 minutes", 480)
    subprocess.run(
        [need("shellcheck"), "--shell=sh", "-"], input=cuda["prepare"] + cuda["install"], text=True, check=True
    )


@pytest.mark.parametrize("service", ["gitlab", pytest.param("github", marks=pytest.mark.long)])
def test_a_job_in_a_bare_debian_and_a_users_repository(
    harness, repository, runnable_project, stand_ins, tmp_path, service
):
    """The system has neither git, Python nor a compiler, and the repository has only a matrix, recipes and a wheel."""
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", repository], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    (tmp_path / "m.yaml").write_text("recipes: [cpu]\nrules: [{labels: [own], image: debian}]")
    ask_for_no_arithmetic(tmp_path)
    flags = ["--pin", runnable_project.head, "--source", runnable_project.path]
    emitted = yaml.safe_load(harness("matrix", "m.yaml", *flags, "--emit", service, code=0).stdout)
    if service == "gitlab":
        job, gate = (each for each in emitted.values() if "script" in each)
        lines = [*job["before_script"], *job["script"], *gate["script"]]
    else:
        (job,), named = emitted["include"], steps()
        (tmp_path / "m.yaml").write_text(f"recipes: [cpu]\nsource: {runnable_project.path}")
        lines = [
            job["prepare"],
            job["install"],
            f"CELL={job['id']}",
            named["Run the cell"]["run"],
            named["Gate"]["run"],
        ]
    root = shutil.copytree(debian("bookworm"), tmp_path / "root", symlinks=True, ignore=shutil.ignore_patterns("dev"))
    # These let the system reach the package servers as this host does.
    for name in ("etc/hosts", "etc/resolv.conf"):
        shutil.copy(f"/{name}", root / name)
    env = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "LLAMA_HARNESS_PACKAGE": wheel, "MATRIX": "m.yaml"}
    env |= {"PIP_CERT": shutil.copy(ssl.get_default_verify_paths().cafile, tmp_path), "PIN": runnable_project.head}
    env |= {"RUNNER_TEMP": tmp_path, "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    subprocess.run(
        [*inside(root, tmp_path, stand_ins.folder), "bash", "-eo", "pipefail", "-c", "\n".join(lines)],
        env=env,
        check=True,
    )
    assert [read(each)["verdict"] for each in tmp_path.glob("logs/*/")] == ["pass"]
