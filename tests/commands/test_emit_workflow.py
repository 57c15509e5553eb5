"""Whole workflows from `matrix --emit`."""

import pytest
import yaml

from harness.errors import UsageError
from harness.release.workflows import workflow_for
from harness.system import installation
from tests.support.command import ROOT

URL = "git+https://example.org/llama-harness@v1"


@pytest.fixture(autouse=True)
def users_repository(tmp_path, monkeypatch):
    (tmp_path / "repo/.git").mkdir(parents=True)
    (tmp_path / "repo/ci").mkdir()
    for name in ("outside.yaml", "repo/ci/m.yaml", "repo/ci/${{ github.token }}.yaml", "repo/ci/h.whl"):
        (tmp_path / name).write_text("recipes: [cpu]\nbranches: [master]")
    (tmp_path / "repo/ci/wrong.yaml").write_text("recipes: [no-such-recipe]")
    (tmp_path / "repo/ci/named.yaml").write_text("include: [{recipe: cpu, name: graviton}]")
    monkeypatch.chdir(tmp_path / "repo")


def own(name):
    return yaml.safe_load((ROOT / ".github/workflows" / name).read_text())


def test_the_projects_own_files_are_what_is_emitted(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert workflow_for("gitlab", None, ".") == (ROOT / ".gitlab-ci.yml").read_text()
    emitted = yaml.safe_load(workflow_for("github", None, "."))
    assert emitted[True]["schedule"] == own("nightly.yml")[True]["schedule"]  # YAML reads `on` as true
    steps = {step.get("name"): step for job in emitted["jobs"].values() for step in job["steps"]}
    called = {step.get("name"): step for job in own("cells.yml")["jobs"].values() for step in job["steps"]}
    assert [name for name in called if steps[name] != called[name]] == ["Sign the records", "Report", "Gate"]
    secret = own("pre-release.yml")["jobs"]["cells"]["secrets"]["signing-key"].strip("${ }")
    assert steps["Sign the records"]["env"]["KEY"] == f"${{{{ inputs.pin && {secret} || '' }}}}"
    assert steps["Gate"]["if"] == "inputs.pin"


@pytest.mark.parametrize(("system", "key"), [("github", "env"), ("gitlab", "variables")])
@pytest.mark.parametrize("name", ["m.yaml", 'inputs.gate PACKAGE: "." #\\1 é😀.yaml'])
@pytest.mark.parametrize(("package", "written"), [("ci/h.whl", "./ci/h.whl"), (URL, URL), (URL[4:], URL), (None, URL)])
def test_the_matrix_and_package_are_text_as_a_job_sees_it(tmp_path, monkeypatch, system, key, name, package, written):
    monkeypatch.setattr(installation, "origin", lambda: URL)
    (tmp_path / "repo/ci" / name).write_text("recipes: [cpu]")
    found = yaml.safe_load(workflow_for(system, f"ci/{name}", package))[key]
    assert (found["MATRIX"], found["LLAMA_HARNESS_PACKAGE"]) == (f"./ci/{name}", written)


@pytest.mark.parametrize(
    ("matrix", "package", "said"),
    [
        ("../../outside.yaml", URL, "would not find"),
        ("wrong.yaml", URL, "no-such-recipe"),
        ("named.yaml", URL, "stands for one machine"),
        ("${{ github.token }}.yaml", URL, "plain text"),
        ("m.yaml", "a\nb", "plain text"),
        ("m.yaml", "--pre", "plain text"),
        ("m.yaml", "git+https://me:hunter2@example.org/h", "holds a login"),
        ("m.yaml", "missing.whl", "would not find"),
        ("m.yaml", "git+file:///home/me/h", "only on this machine"),
        ("m.yaml", None, "not known"),
    ],
)
def test_what_cannot_work_on_a_runner_is_refused(monkeypatch, matrix, package, said):
    monkeypatch.setattr(installation, "origin", lambda: "")
    with pytest.raises(UsageError, match=said) as caught:
        workflow_for("github", f"ci/{matrix}", package)
    assert "hunter2" not in str(caught.value)


def test_no_file_is_overwritten_and_no_flag_is_ignored(harness, tmp_path):
    emit, path = ["matrix", "--emit=github-workflow", f"--package={URL}"], tmp_path / ".github/workflows/llama.yml"
    harness(*emit, "--output", path, code=0)
    assert path.read_text() == harness(*emit, code=0).stdout
    path.write_text("mine")
    assert "exists" in harness(*emit, "--output", path, code=2).stderr
    assert path.read_text() == "mine"
    for flag in ("--pin=default", "--only=cpu"):
        assert "takes only" in harness(*emit, flag, code=2).stderr
    assert "are for a workflow" in harness("matrix", "--list", "--output=x.yml", code=2).stderr


def test_a_workflow_is_not_emitted_where_names_mean_other_recipes(monkeypatch):
    monkeypatch.chdir("ci")
    with pytest.raises(UsageError, match="top of the repository"):
        workflow_for("github", "m.yaml", URL)


def test_a_hosted_runner_does_not_stand_in_for_a_named_machine(harness):
    assert "cpu@own+graviton" in harness("matrix", "repo/ci/named.yaml", "--emit=gitlab", code=2).stderr


def test_a_release_has_no_job_for_a_cell_that_is_waived(harness, tmp_path):
    waivers = "[{cell: sycl, reason: away, until: 2999-01-01}, {cell: cuda, reason: back, until: 2020-01-01}]"
    (tmp_path / "m.yaml").write_text(f"recipes: [cuda, sycl]\nwaivers: {waivers}")
    for flags, backends in (([], ["cuda", "sycl"]), (["--pin=default"], ["cuda"])):
        jobs = harness("matrix", "m.yaml", "--emit=github", *flags, code=0).json["include"]
        assert [job["backend"] for job in jobs] == backends
