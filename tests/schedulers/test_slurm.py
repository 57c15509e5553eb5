"""Jobs that end without a result, with scripts in place of Slurm's commands."""

import os
import subprocess

import pytest

from harness.records.store import gather
from harness.release.gate import MatrixChoice
from harness.release.matrix import MatrixOptions, run_matrix
from harness.release.scheduler import Job
from harness.release.slurm import SlurmScheduler, read_nodes, resources_for
from harness.schema.matrix import Traits
from harness.system.progress import SILENT
from harness.verdicts.audit import audit


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """sbatch stores the job's script and runs `then`. squeue reports `state`."""

    def install(state, then=""):
        sbatch = f'for last; do :; done; printf %s "${{last#--wrap=}}" > script; {then}\necho 7'
        for name, body in {"sbatch": sbatch, "squeue": f"echo 7 {state}", "scancel": ""}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


@pytest.mark.parametrize(
    ("state", "status", "reason"),
    [
        ("NODE_FAIL", "inconclusive", "node-lost"),
        ("PREEMPTED", "inconclusive", "preempted"),
        ("CANCELLED", "inconclusive", "killed"),
        ("TIMEOUT", "fail", "timeout"),
    ],
)
def test_a_job_without_a_result_gets_a_record(slurm, tmp_path, state, status, reason):
    slurm(state)
    (tmp_path / "m.yaml").write_text("recipes: cpu")
    (result,) = run_matrix(MatrixChoice("m.yaml"), MatrixOptions(tmp_path / "logs", slurm=True), SILENT)
    assert (result.status, result.reason.partition(":")[0]) == (status, reason)
    (stored,) = gather([tmp_path / "logs"]).records
    assert (stored.record.verdict, stored.record.cell.id, audit(stored).result) == (status, "cpu@own", "sound")


def test_a_login_reaches_the_job_but_not_its_script(slurm, tmp_path):
    slurm("COMPLETED", then="sh script")
    word = "--source=https://bob:planted'$x@example.invalid/x.git"
    (result,) = SlurmScheduler(tmp_path, SILENT).run([Job("cell", ("echo", word), False, Traits())])
    assert result.stdout.read_text() == f"{word}\n"
    assert "planted" not in (tmp_path / "script").read_text()
    assert b"was not exported" in subprocess.run(["sh", "script"], capture_output=True, check=False).stderr


def test_a_job_on_another_cluster_is_followed_and_cancelled_there(tmp_path, monkeypatch):
    scripts = {
        "sbatch": "echo '7;north'",
        "squeue": 'case "$*$SQUEUE_PARTITION" in --clusters=north*--all*%T) echo "CLUSTER: north\n7 TIMEOUT";; esac',
        "scancel": 'echo "$1" >> cancelled',
    }
    for name, body in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    (result,) = SlurmScheduler(tmp_path, SILENT).run([Job("cell", ("true",), False, Traits())])
    assert result.ending == "timed out"
    assert "--clusters=north" in (tmp_path / "cancelled").read_text()


@pytest.mark.parametrize(
    ("slurm", "model_gib", "expected"),
    [
        ({}, 0, (8, "16384M")),
        ({}, 40, (8, "65536M")),
        ({"partition": "small"}, 0, (2, "3600M")),
        ({"partition": "unset"}, 0, (4, None)),
        ({"cpus": 32, "memory": "1T"}, 0, (32, "1T")),
        ({"args": ["-c", "4", "--mem-per-cpu=3G"]}, 0, (None, None)),
    ],
)
def test_a_job_asks_for_cores_and_memory_that_a_node_has(slurm, model_gib, expected):
    job = Job("cell", (), False, Traits.model_validate({"slurm": slurm}), model_bytes=model_gib << 30)
    nodes = read_nodes("CLUSTER: north\nbig* 64 512000\nsmall 2 4000\nunset 4 1\n", job.traits.slurm.partition)
    assert tuple(resources_for(job, nodes, {}).values()) == (*expected, None)


@pytest.mark.parametrize(
    ("slurm", "env", "expected"),
    [
        ({}, {}, "gpu:1"),
        ({"gpus": 0}, {}, None),
        ({"gpus": 2}, {"SBATCH_GRES": "gpu:1,tmp:9G"}, "tmp:9G,gpu:2"),
        ({}, {"SBATCH_GRES": "gpu:a100:1"}, None),
        ({"args": ["--gres=gpu:a100:2"]}, {}, None),
        ({"args": ["--gres", "tmp:9G,gpu:2"], "gpus": 1}, {}, None),
        ({"args": ["--gres=gpumem:20g"]}, {}, "gpumem:20g,gpu:1"),
        ({"args": ["--gres=none"]}, {}, "gpu:1"),
        ({"args": ["-G2"]}, {}, None),
        ({"args": ["--gpus-per-node=2"]}, {}, None),
        ({"args": ["--gres=tmp:9G", "--gpu-bind=closest"]}, {}, "tmp:9G,gpu:1"),
    ],
)
def test_the_users_own_request_for_gpus_stands(slurm, env, expected):
    assert resources_for(Job("cell", (), True, Traits.model_validate({"slurm": slurm})), [], env)["gres"] == expected
