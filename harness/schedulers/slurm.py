"""Run commands as Slurm jobs. The nodes must share this host's files."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from harness.errors import PrerequisiteError, Reason
from harness.redaction import Secrets
from harness.schedulers.base import Ending, Job, JobResult
from harness.system import process
from harness.system.progress import Progress

_UNLISTED = "UNKNOWN"
# The states in which a job has ended, from JOB STATE CODES in `man squeue`.
_ENDINGS: dict[str, tuple[Ending, Reason | None]] = {
    "COMPLETED": ("exited", None),
    "FAILED": ("exited", None),
    "TIMEOUT": ("timed out", None),
    "DEADLINE": ("timed out", None),
    "OUT_OF_MEMORY": ("out of memory", None),
    "NODE_FAIL": ("lost", Reason.NODE_LOST),
    "BOOT_FAIL": ("lost", Reason.NODE_LOST),
    "PREEMPTED": ("lost", Reason.PREEMPTED),
    "CANCELLED": ("lost", Reason.KILLED),
    _UNLISTED: ("unknown", Reason.NODE_LOST),
}
_COMMAND_SECONDS = 120
_LONGEST_PAUSE_SECONDS = 30
_GIVE_UP_SECONDS = 1800


@dataclass(frozen=True)
class SlurmScheduler:
    logs: Path
    progress: Progress

    def run(self, jobs: Sequence[Job]) -> Iterator[JobResult]:
        if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
            hint = "Run this on a login node of the cluster."
            raise PrerequisiteError("sbatch, squeue or scancel was not found", hint)
        folder = Path(mkdtemp(prefix="slurm-", dir=self.logs)).absolute()
        waiting: dict[str, Job] = {}
        try:
            for job in jobs:
                done = _submit(job, folder)
                if done.ok and (number := re.search(r"^(\d+)(;\S+)?$", done.output, re.MULTILINE)):
                    waiting[number[1]] = job
                    self.progress.notice(f"{job.name} is job {number[1]}")
                else:
                    yield JobResult(job, "refused", f"Slurm refused it: {_secrets(job).hide(done.last_line)}")
            total = len(waiting)
            with self.progress.step(f"Waiting for {total} jobs") as advance:
                for count, (job, state) in enumerate(_wait_for(waiting, folder.name), start=1):
                    advance(count, total)
                    ending, reason = _ENDINGS[state]
                    yield JobResult(job, ending, f"its Slurm job ended as {state}", *_outputs(job, folder), reason)
        finally:
            # Cancel by name, to include a job whose sbatch was interrupted.
            process.run(["scancel", "--name", folder.name], timeout=_COMMAND_SECONDS)


def _outputs(job: Job, folder: Path) -> tuple[Path, Path]:
    return folder / f"{job.name}.json", folder / f"{job.name}.log"


def _secrets(job: Job) -> Secrets:
    return Secrets.among([os.environ], job.argv)


def _submit(job: Job, folder: Path) -> process.Finished:
    slurm, (stdout, stderr) = job.traits.slurm, _outputs(job, folder)
    gpus = int(job.needs_gpu) if slurm.gpus is None else slurm.gpus
    flags = {
        "job-name": folder.name,
        "comment": job.name,
        "output": str(stderr).replace("%", "%%"),
        "constraint": slurm.constraint,
        "partition": slurm.partition,
        "time": slurm.time,
        "gres": gpus and f"gpu:{gpus}",
    }
    command, variables = _command_without_secrets(job)
    given = (f"--{flag}={value}" for flag, value in flags.items() if value)
    script = f"exec {command} > {shlex.quote(str(stdout))}"
    argv = ["sbatch", "--parsable", "--no-requeue", *slurm.args, *given, f"--wrap={script}"]
    return process.run(argv, env={**os.environ, **variables}, timeout=_COMMAND_SECONDS)


def _command_without_secrets(job: Job) -> tuple[str, dict[str, str]]:
    """Return the job's shell command and its variables. Slurm stores scripts, so a word with a secret is a variable."""
    secrets, words, variables = _secrets(job), [], {}
    for index, word in enumerate(job.argv):
        if secrets.hide(word) == word:
            words.append(shlex.quote(word))
        else:
            variables[name := f"HARNESS_JOB_ARGUMENT_{index}"] = word
            words.append(f'"${{{name}:?was not exported; remove --export from slurm.args}}"')
    return " ".join(words), variables


def _wait_for(jobs: dict[str, Job], name: str) -> Iterator[tuple[Job, str]]:
    """Yield each job with its final state, and remove it from `jobs`."""
    pause, answered = 0.5, time.monotonic()
    while jobs:
        time.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_PAUSE_SECONDS)
        argv = ["squeue", "--noheader", "--states=all", "--name", name, "--format=%i %T"]
        done = process.run(argv, timeout=_COMMAND_SECONDS)
        if done.ok:
            answered, states = time.monotonic(), dict(re.findall(r"^(\d+) (\w+)", done.output, re.MULTILINE))
            for number in [number for number in jobs if states.get(number, _UNLISTED) in _ENDINGS]:
                yield jobs.pop(number), states.get(number, _UNLISTED)
        elif time.monotonic() - answered > _GIVE_UP_SECONDS:
            raise PrerequisiteError(f"Slurm has not answered for half an hour: {done.last_line}", "Check the cluster.")
