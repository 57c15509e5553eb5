"""The CI files: checked by the real linters, and their commands run."""

import json
import os
import shutil
import ssl
import subprocess
import sys
import sysconfig
import zipfile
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
    for service in ("github", "gitlab"):
        harness("matrix", f"--emit={service}-workflow", "--package=.", f"--output={service}.yml", code=0)
    subprocess.run([need("actionlint"), *WORKFLOWS, tmp_path / "github.yml"], cwd=ROOT, check=True)
    against_schema("github-actions", ACTION)
    (tmp_path / "child.yml").write_text(harness("matrix", "--emit", "gitlab", "--pin", "default", code=0).stdout)
    against_schema("gitlab-ci", ROOT / ".gitlab-ci.yml", tmp_path / "child.yml", tmp_path / "gitlab.yml")


@pytest.mark.long
def test_the_wheel_alone_writes_valid_workflows_and_can_be_built_again(repository, tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps"]
    subprocess.run([*build, repository], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    # Without `site`, the hook of an editable install cannot put the checkout in the wheel's place.
    env = {**os.environ, "PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"}
    python = [sys.executable, "-S"]
    (tmp_path / "it's: #1.yaml").write_text("recipes: [cpu, cuda]\nbranches: [master]")
    for service in ("github", "gitlab"):
        flags = [f"--emit={service}-workflow", f"--package={wheel.name}", f"--output={service}.yml"]
        subprocess.run([*python, "-m", "harness", "matrix", "it's: #1.yaml", *flags], env=env, check=True)
    subprocess.run([need("actionlint"), "github.yml"], check=True)
    against_schema("github-workflows", "github.yml")
    against_schema("gitlab-ci", "gitlab.yml")

    code = "from harness.system.installation import *; print(json.dumps(source_files(), default=str))"
    for name, path in json.loads(subprocess.check_output([*python, "-c", code], env=env)).items():
        assert Path(path).is_relative_to(tmp_path / "site")
        (tmp_path / "bundled" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "bundled" / name)
    subprocess.run([*build, "--wheel-dir=again", "./bundled"], check=True)
    with zipfile.ZipFile(tmp_path / "again" / wheel.name) as archive:
        for name in (".github/workflows/cells.yml", ".gitlab-ci.yml"):
            assert archive.read(f"harness/project/{name}") == (ROOT / name).read_bytes()


def test_an_emitted_workflow_plans_the_cells_of_its_own_matrix(harness, shell, tmp_path):
    name = '-it\'s `touch ran`; a "b".yaml'
    (tmp_path / name).write_text("recipes: [vulkan]")
    github, gitlab = (
        yaml.safe_load(harness("matrix", f"--emit={service}-workflow", "--package=.", "--", name, code=0).stdout)
        for service in ("github", "gitlab")
    )
    assert shell(github["jobs"]["plan"]["steps"][-1]["run"], MATRIX=github["env"]["MATRIX"]) == 0
    assert shell(gitlab["plan"]["script"][-1], **gitlab["variables"]) == 0
    assert '"id": "vulkan@default"' in (tmp_path / "GITHUB_OUTPUT").read_text()
    pipeline = yaml.safe_load((tmp_path / "cells.yml").read_text())
    assert (shell("\n".join(pipeline["gate"]["script"])), (tmp_path / "ran").exists()) == (1, False)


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


def key_pair():
    key = subprocess.check_output([need("openssl"), "genpkey", "-algorithm", "ed25519"], text=True)
    return key, subprocess.check_output(["openssl", "pkey", "-pubout"], input=key, text=True)


def test_the_github_steps_from_plan_to_gate(shell, tmp_path):
    script = {name: step.get("run") for name, step in steps().items()}
    key, public = key_pair()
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
    keys = dict(zip(("LLAMA_HARNESS_SIGNING_KEY", "LLAMA_HARNESS_PUBLIC_KEY"), key_pair(), strict=True))
    assert [shell("\n".join(pipeline[job]["script"]), **keys) for job in ("gate", "cpu@default", "gate")] == [1, 0, 0]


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
