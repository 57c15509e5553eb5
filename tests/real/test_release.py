"""A matrix from the night to the gate: here, on a real Slurm, and through a pack."""

import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.command import COMMAND, wait_for
from tests.support.slurm import ask, cluster

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("cpu_build")]

MATRIX = """\
recipes: [cpu, vulkan-software, cuda]
pins: [default]
rules:
  - {recipe: vulkan-software, slurm: {constraint: vulkan}}
  - {recipe: cuda, set: [run.env.CUDA_VISIBLE_DEVICES=-1]}
"""


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory() as folder, cluster(Path(folder)) as env:  # a socket's path must be short
        yield env


@pytest.mark.parametrize("flags", [[], ["--slurm"]], ids=["here", "slurm"])
def test_from_a_night_to_a_release(harness, vulkan_build, slurm, tmp_path, flags):
    (tmp_path / "m.yaml").write_text(MATRIX)
    cells = harness("matrix", "m.yaml", *flags, "--json", env=slurm, code=3).json["cells"]
    assert [cell["status"] for cell in cells] == ["pass", "pass", "not run"]
    assert harness("gate", "m.yaml", "--json", code=1).json["summary"] == "no passing record for cuda@default"
    (tmp_path / "m.yaml").write_text(MATRIX + "  - {recipe: cuda, required: false}\n")
    harness("gate", "m.yaml", code=0)
    log = tmp_path / "logs" / cells[1]["record"] / "run.log"
    log.write_text(log.read_text().replace("llvmpipe", "Radeon"))
    assert "run.log was changed" in harness("gate", "m.yaml", code=1).stdout


def start_a_slow_job(slurm, tmp_path):
    (tmp_path / "m.yaml").write_text(
        "recipes: cpu\nrules: [{set: [bench.repetitions=1000], slurm: {time: 60, partition: unseen}}]"
    )
    command = [*COMMAND, "matrix", "m.yaml", "--slurm", "--json"]
    env = {**os.environ, **slurm, "LLAMA_HARNESS_LOCK": str(tmp_path / "lock")}
    night = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    wait_for(lambda: list(tmp_path.glob("logs/*/run.log")))
    return night, ask(slurm, "squeue", "--all", "--noheader", "--states=running", "--format=%i")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (["scancel", "{}"], (4, "inconclusive", "killed")),
        (["scontrol", "update", "job={}", "EndTime=now+1"], (1, "fail", "timeout")),
    ],
    ids=["cancelled", "timed out"],
)
def test_a_job_that_is_ended_leaves_a_record(harness, slurm, tmp_path, ending, expected):
    night, job = start_a_slow_job(slurm, tmp_path)
    ask(slurm, *(word.format(job) for word in ending))
    (cell,) = json.loads(night.communicate(timeout=120)[0])["cells"]
    assert (night.returncode, cell["status"], cell["reason"].partition(":")[0]) == expected
    assert harness("gate", "m.yaml", "--json", code=1).json["cells"][0]["status"] == expected[1]


def test_ctrl_c_cancels_the_jobs(slurm, tmp_path):
    night, job = start_a_slow_job(slurm, tmp_path)
    assert ask(slurm, "squeue", "--all", "--noheader", "--format=%c %m", f"--jobs={job}") == "2 3600M"
    night.send_signal(signal.SIGINT)
    night.communicate(timeout=30)
    assert night.returncode == 130
    wait_for(
        lambda: (
            ask(slurm, "squeue", "--all", "--noheader", "--states=all", "--format=%T", f"--jobs={job}") == "CANCELLED"
        )
    )


def test_build_here_and_verify_there(harness, tmp_path):
    harness("build", "cpu", "--export", "pack.tar.gz", "--logs", "builder", code=0)
    result = harness.verify("cpu", "--bin-dir", "pack.tar.gz", env={"LLAMA_HARNESS_CACHE": "there"}, code=0)
    assert result.json["build"]["bin_dir"].startswith(str(tmp_path / "there"))
    (tmp_path / "m.yaml").write_text("recipes: cpu")
    harness("gate", "m.yaml", code=0)


def test_a_record_is_repeated_with_what_differs(harness):
    first = harness.verify(settings=["run.args=[-t, 1]"], code=0)
    again = harness.verify(harness.folder(first) / "record.json", settings=["run.context=512"], code=0).json
    assert again["repeats"] == {
        "record": first.json["id"],
        "differences": [{"topic": "run.context", "a": "2048", "b": "512"}],
    }
    assert again["run"]["argv"][-2:] == ["-t", "1"]
