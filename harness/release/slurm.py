"""Run commands as Slurm jobs. The nodes must share this host's files."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from harness.errors import PrerequisiteError
from harness.redaction import Secrets
from harness.release.scheduler import Ending, Job, JobResult
from harness.schema.results import Reason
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
# A user's shell may set these to filter what the commands list or cancel.
_FILTERS = ("SQUEUE_", "SCANCEL_", "SINFO_")
_CORES = 8
_MIB = 2**20
_SPARE_BYTES = 4 << 30  # for the KV cache, the converter and the harness
_SETS_CORES = re.compile(r"-c\d*|--(cpus-per-task|cpus-per-gpu|exclusive)(=.*)?|SBATCH_(CPUS_PER_GPU|EXCLUSIVE)")
# sbatch refuses two requests for memory, and a job that has a node to itself needs no limit.
_SETS_MEMORY = re.compile(r"--(mem(-per-cpu|-per-gpu)?|exclusive)(=.*)?|SBATCH_(MEM_PER_(NODE|CPU|GPU)|EXCLUSIVE)")
_SETS_GPUS = re.compile(
    r"(?:^| )(?:-G|--gpus\b|SBATCH_GPUS\w*="
    r"|(?:--gres|--tres-per-task|SBATCH_GRES|SBATCH_TRES_PER_TASK)[= ](?:\S*[,/:])?(?:gpu|mps|shard)\b)"
)
_GRES = re.compile(r"(?:^| )(?:--gres|SBATCH_GRES)[= ](\S+)")


class Node(NamedTuple):
    cores: int
    mib: int


class _JobId(NamedTuple):
    """Each cluster numbers its own jobs."""

    cluster: str
    """Empty for the cluster of this host."""
    number: str


@dataclass(frozen=True)
class SlurmScheduler:
    logs: Path
    progress: Progress

    def run(self, jobs: Sequence[Job]) -> Iterator[JobResult]:
        if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
            hint = "Run this on a login node of the cluster."
            raise PrerequisiteError("sbatch, squeue or scancel was not found", hint)
        folder = Path(mkdtemp(prefix="slurm-", dir=self.logs)).absolute()
        waiting: dict[_JobId, Job] = {}
        clusters, nodes_of = {""}, cache(_nodes)
        try:
            for job in jobs:
                asked = _option(job, "M", "clusters?", "SBATCH_CLUSTERS", "SLURM_CLUSTERS") or ""
                partition = job.traits.slurm.partition or _option(job, "p", "partition", "SBATCH_PARTITION")
                clusters.add(asked)
                done = _submit(job, folder, nodes_of(asked, partition))
                if done.ok and (found := re.search(r"^(\d+)(?:;(\S+))?$", done.output, re.MULTILINE)):
                    clusters.add(cluster := found[2] or "")
                    waiting[_JobId(cluster, found[1])] = job
                    self.progress.notice(f"{job.name} is job {found[1]}{cluster and f' on {cluster}'}")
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
            for cluster in sorted(clusters):
                _ask("scancel", cluster, "--name", folder.name)


def _ask(program: str, cluster: str, *args: str) -> process.Finished:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    where = [f"--clusters={cluster}"] if cluster else []
    return process.run([program, *where, *args], env=env, timeout=_COMMAND_SECONDS)


def _option(job: Job, letter: str, name: str, *variables: str) -> str | None:
    """Return the value that sbatch will have for an option, from slurm.args or from its variables."""
    given = re.findall(rf"(?:^| )(?:-{letter} ?|--{name}[= ])(\S+)", " ".join(job.traits.slurm.args))
    return given[-1] if given else next(filter(None, map(os.environ.get, variables)), None)


def _nodes(cluster: str, partition: str | None) -> list[Node]:
    return read_nodes(_ask("sinfo", cluster, "--all", "--noheader", "--Node", "--format=%P %c %m").output, partition)


def _outputs(job: Job, folder: Path) -> tuple[Path, Path]:
    return folder / f"{job.name}.json", folder / f"{job.name}.log"


def _secrets(job: Job) -> Secrets:
    return Secrets.among([os.environ], job.argv)


def _submit(job: Job, folder: Path, nodes: Sequence[Node]) -> process.Finished:
    slurm, (stdout, stderr) = job.traits.slurm, _outputs(job, folder)
    flags = {
        "job-name": folder.name,
        "comment": job.name,
        "output": str(stderr).replace("%", "%%"),
        "constraint": slurm.constraint,
        "partition": slurm.partition,
        "time": slurm.time,
        **resources_for(job, nodes, os.environ),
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


def _wait_for(jobs: dict[_JobId, Job], name: str) -> Iterator[tuple[Job, str]]:
    """Yield each job with its final state, and remove it from `jobs`."""
    pause, answered = 0.5, dict.fromkeys((each.cluster for each in jobs), time.monotonic())
    while jobs:
        time.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_PAUSE_SECONDS)
        for cluster in sorted({each.cluster for each in jobs}):
            # Without --all, squeue leaves out hidden partitions.
            done = _ask("squeue", cluster, "--all", "--noheader", "--states=all", "--name", name, "--format=%i %T")
            if done.ok:
                answered[cluster], states = time.monotonic(), dict(re.findall(r"^(\d+) (\w+)", done.output, re.M))
                for each in [each for each in jobs if each.cluster == cluster]:
                    if (state := states.get(each.number, _UNLISTED)) in _ENDINGS:
                        yield jobs.pop(each), state
            elif time.monotonic() - answered[cluster] > _GIVE_UP_SECONDS:
                summary = f"Slurm has not answered for half an hour: {done.last_line}"
                raise PrerequisiteError(summary, "Check the cluster.")


def read_nodes(listing: str, partition: str | None) -> list[Node]:
    """Read `sinfo --Node --format='%P %c %m'`. A star marks the default partition."""
    rows = re.findall(r"^(\S+) (\d+)\+? (\d+)\+?$", listing, re.MULTILINE)
    named = partition.split(",") if partition else [name.rstrip("*") for name, _, _ in rows if name.endswith("*")]
    chosen = [row for row in rows if row[0].rstrip("*") in named] or rows
    return [Node(int(cores), int(mib)) for _, cores, mib in chosen]


def resources_for(job: Job, nodes: Sequence[Node], env: Mapping[str, str]) -> dict[str, object]:
    """Return sbatch's flags for cores, memory and GPUs. Unasked, many clusters give one core and little memory.

    A request that the user has made in any way is left alone.
    """
    slurm = job.traits.slurm
    cores = slurm.cpus or min([_CORES, *(node.cores for node in nodes)])
    wanted = max(cores * job.bytes_per_core, job.model_bytes * 3 // 2 + _SPARE_BYTES) // _MIB
    # sinfo does not subtract what a node reserves for its system. A node of 1 MiB has no memory configured.
    mib = min([wanted, *(node.mib * 9 // 10 for node in nodes)])
    given = (*slurm.args, *env)
    return {
        "cpus-per-task": slurm.cpus or (None if any(map(_SETS_CORES.fullmatch, given)) else cores),
        "mem": slurm.memory or (None if not mib or any(map(_SETS_MEMORY.fullmatch, given)) else f"{mib}M"),
        "gres": _gres(job, env),
    }


def _gres(job: Job, env: Mapping[str, str]) -> str | None:
    """sbatch keeps only the last --gres, so the user's other resources are repeated in this one."""
    slurm = job.traits.slurm
    given = " ".join([*(f"{name}={value}" for name, value in env.items() if name.startswith("SBATCH_")), *slurm.args])
    gpus = int(job.needs_gpu and not _SETS_GPUS.search(given)) if slurm.gpus is None else slurm.gpus
    if not gpus or _SETS_GPUS.search(" ".join(slurm.args)):
        return None
    listed = (each for value in _GRES.findall(given)[-1:] for each in value.split(","))
    others = (each for each in listed if not re.match(r"gpu\b|none$", each))
    return ",".join([*others, f"gpu:{gpus}"])
