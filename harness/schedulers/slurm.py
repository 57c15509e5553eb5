"""A matrix's cells as Slurm jobs. The nodes share this host's files, and Slurm does the scheduling."""

import re
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from pydantic import BaseModel

from harness.commands.matrix import attempt_for, result_for
from harness.errors import PrerequisiteError, StageError
from harness.recipe.cells import Cell
from harness.records.gate import result_of
from harness.records.recorder import Attempt
from harness.schema.gate import CellResult
from harness.schema.record import Kind
from harness.schema.results import FailureClass
from harness.system import process
from harness.system.files import read_fact
from harness.system.progress import Progress

_ENDED = {
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "BOOT_FAIL",
    "DEADLINE",
    "PREEMPTED",
}
_GONE = "GONE"
_SECONDS = 120
_LONGEST_PAUSE = 30
_PATIENCE = 1800


class _Printed(BaseModel):
    cells: tuple[CellResult]


@dataclass(frozen=True)
class _Job:
    cell: Cell
    output: Path
    errors: Path
    kind: Kind


def run_on_slurm(cells: Sequence[Cell], command: Sequence[str], logs: Path, progress: Progress) -> Iterator[CellResult]:
    """`command` runs the matrix here, and is given each cell's id."""
    if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
        raise PrerequisiteError("sbatch, squeue or scancel was not found", "Run this on a login node of the cluster.")
    folder = Path(mkdtemp(prefix="slurm-", dir=logs)).absolute()
    jobs: dict[str, _Job] = {}
    kind: Kind = "build" if "--build-only" in command else "verify"
    try:
        for cell in cells:
            job = _Job(cell, folder / f"{cell.id}.json", folder / f"{cell.id}.log", kind)
            done = process.run(_sbatch(job, command, folder.name), timeout=_SECONDS)
            if done.ok and (number := re.search(r"^(\d+)(;\S+)?$", done.output, re.MULTILINE)):
                jobs[number[1]] = job
                progress.notice(f"{cell.id} is job {number[1]}")
            else:
                yield result_of(cell, "not run", f"Slurm refused it: {done.last_line}")
        with progress.step(f"Waiting for {len(jobs)} jobs") as advance:
            total = len(jobs)
            for job, state in _endings(jobs, folder.name):
                advance(total - len(jobs), total)
                yield _result(job, state, logs, progress)
    finally:
        # By name, so that a job whose sbatch was interrupted goes too.
        process.run(["scancel", "--name", folder.name], timeout=_SECONDS)


def _sbatch(job: _Job, command: Sequence[str], name: str) -> list[str]:
    cell, slurm = job.cell, job.cell.traits.slurm
    gpus = int(cell.needs_gpu and job.kind == "verify") if slurm.gpus is None else slurm.gpus
    flags = {
        "job-name": name,
        "comment": cell.id,
        "output": str(job.errors).replace("%", "%%"),
        "constraint": slurm.constraint,
        "partition": slurm.partition,
        "time": slurm.time,
        "gres": gpus and f"gpu:{gpus}",
    }
    script = f"exec {shlex.join([*command, '--only', cell.id, '--json'])} > {shlex.quote(str(job.output))}"
    given = (f"--{flag}={value}" for flag, value in flags.items() if value)
    return ["sbatch", "--parsable", "--no-requeue", *slurm.args, *given, f"--wrap={script}"]


def _endings(jobs: dict[str, _Job], name: str) -> Iterator[tuple[_Job, str]]:
    """Take each job out of `jobs` as it ends."""
    pause, answered = 0.5, time.monotonic()
    while jobs:
        time.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_PAUSE)
        done = process.run(["squeue", "--noheader", "--states=all", "--name", name, "--format=%i %T"], timeout=_SECONDS)
        if done.ok:
            answered, states = time.monotonic(), dict(re.findall(r"^(\d+) (\w+)", done.output, re.MULTILINE))
            for number in [number for number in jobs if states.get(number, _GONE) in {*_ENDED, _GONE}]:
                yield jobs.pop(number), states.get(number, _GONE)
        elif time.monotonic() - answered > _PATIENCE:
            raise PrerequisiteError(f"Slurm has not answered for half an hour: {done.last_line}", "Check the cluster.")


def _result(job: _Job, state: str, logs: Path, progress: Progress) -> CellResult:
    if state in ("COMPLETED", "FAILED", _GONE):
        for _ in range(10):  # a network file system shows the file late
            with suppress(OSError, ValueError):
                return _Printed.model_validate_json(job.output.read_bytes()).cells[0]
            time.sleep(0.3)

    def fail(attempt: Attempt) -> None:
        last = read_fact(job.errors).rpartition("\n")[2][:200]
        summary = f"its Slurm job ended as {state} without a result{f': {last}' if last else ''}"
        class_: FailureClass = "timeout" if state in ("TIMEOUT", "DEADLINE") else "crash"
        raise StageError(class_, "run", summary, f"Read {job.errors}, and check the cell's slurm.time.")

    # The job left no verdict, so this record is what a gate sees.
    return result_for(job.cell, attempt_for(job.cell, Attempt(job.cell.recipe, job.kind, logs, progress)).run(fail))
