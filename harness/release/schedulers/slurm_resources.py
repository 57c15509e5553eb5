"""The cores, memory and GPUs that a Slurm job asks for. Unasked, many clusters give one core and little memory."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harness.release.schedulers.base import Job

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


def read_nodes(listing: str, partition: str | None) -> list[Node]:
    """Read `sinfo --Node --format='%P %c %m'`. A star marks the default partition."""
    rows = re.findall(r"^(\S+) (\d+)\+? (\d+)\+?$", listing, re.MULTILINE)
    named = partition.split(",") if partition else [name.rstrip("*") for name, _, _ in rows if name.endswith("*")]
    chosen = [row for row in rows if row[0].rstrip("*") in named] or rows
    return [Node(int(cores), int(mib)) for _, cores, mib in chosen]


def resources_for(job: Job, nodes: Sequence[Node], env: Mapping[str, str]) -> dict[str, object]:
    """Return values for sbatch's flags. A request that the user has made in any way is left alone."""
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
    others = (
        each for listed in _GRES.findall(given)[-1:] for each in listed.split(",") if not re.match(r"gpu\b|none$", each)
    )
    return ",".join([*others, f"gpu:{gpus}"])
