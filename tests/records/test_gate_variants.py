"""The gate collects the variants of the CPU backend from the runs of several hosts."""

from datetime import UTC, datetime, timedelta

import pytest

from harness import load_recipe
from harness.records.store import gather
from harness.release.cells import cells_of, read_matrix
from harness.release.decide import Policy, gate
from tests.support.records import audit_seal, captured, failing, read, write_run

NOW = datetime.now(UTC)
CPUS = {"haswell": ["avx2"], "icelake": ["avx2", "avx512f"]}
NEEDS_ICELAKE = "recipes: cpu\nrules: [{variants: Icelake}]"


@pytest.fixture
def run(tmp_path):
    sample = read(captured("cpu", tmp_path / "sample"))

    def run(cpu, hours_ago, recipe="cpu", overrides=(), **parts):
        statuses = {
            name: "confirmed" if set(needs) <= set(CPUS[cpu]) else "unavailable" for name, needs in CPUS.items()
        }
        checks = [{"name": f"variant.{name}", "status": status, "detail": ""} for name, status in statuses.items()]
        parts = {"host": sample["host"] | {"cpu": cpu, "cpu_features": CPUS[cpu]}, "checks": checks, **parts}
        started = NOW - timedelta(hours=hours_ago)
        return write_run(tmp_path / "logs", sample, load_recipe(recipe, overrides=overrides), started, **parts)

    return run


@pytest.fixture
def decide(tmp_path):
    def decide(text="recipes: cpu"):
        (tmp_path / "m.yaml").write_text(text)
        policy = Policy(NOW, timedelta(days=7), (), audit_seal, lambda path: None)
        return gate(cells_of(read_matrix(str(tmp_path / "m.yaml")), {}), gather([tmp_path / "logs"]), policy).cells[0]

    return decide


def test_a_variant_that_no_host_ran_is_listed_and_can_be_required(run, decide):
    run("haswell", 1)
    assert (decide().status, decide().not_checked) == ("pass", ("variant.icelake",))
    assert decide(NEEDS_ICELAKE).reason.startswith("no host has passed the variant icelake")


def test_another_hosts_pass_supplies_it(run, decide):
    run("haswell", 1)
    run("icelake", 2)
    assert (decide(NEEDS_ICELAKE).status, decide().not_checked) == ("pass", ())


def test_a_pass_that_is_too_old_or_edited_does_not(run, decide):
    run("haswell", 1)
    run("icelake", 8 * 24)
    edited = run("icelake", 2) / "record.json"
    edited.write_text(edited.read_text().replace('"cpu": "icelake"', '"cpu": "other"'))
    assert decide(NEEDS_ICELAKE).status == "missing"


def test_a_pass_of_other_binaries_does_not(run, decide):
    build = read(run("haswell", 1))["build"]
    run("icelake", 2, overrides=["build.options.GGML_LTO=ON"], build=build | {"files": {"llama-cli": "0" * 64}})
    assert decide(NEEDS_ICELAKE).status == "missing"


def test_a_pass_on_an_older_cpu_does_not_hide_a_failure_on_a_newer_one(run, decide):
    run("icelake", 3, **failing("witness", "output"))
    run("haswell", 1)
    assert (decide().status, "on icelake" in decide().reason) == ("fail", True)
    run("icelake", 2)
    assert decide().status == "pass"


def test_only_a_pass_replaces_that_failure_and_a_timeout_is_none(run, decide):
    run("haswell", 1)
    run("icelake", 4, **failing("run", "timeout"))
    assert decide().status == "pass"
    run("icelake", 3, **failing("run", "crash"))
    run("icelake", 2, verdict="inconclusive", exit_code=4)
    assert decide().status == "fail"


def test_runs_of_the_same_files_with_other_settings(run, decide):
    run("haswell", 1)
    run("icelake", 5, overrides=["run.threads=3", "witnesses.tolerance=0.9"])
    assert decide(NEEDS_ICELAKE).status == "missing"
    run("icelake", 4, overrides=["run.threads=3"])
    run("icelake", 3, overrides=["run.threads=3"], **failing())
    assert decide(NEEDS_ICELAKE).status == "pass"
    wrong = [{"name": "variant.icelake", "status": "contradicted", "detail": ""}]
    run("icelake", 2, overrides=["run.threads=3"], checks=wrong, **failing("witness", "output"))
    assert decide().status == "fail"
