"""Settings that llama.cpp accepts, and that this host, build or model then does not honour."""

import os
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.errors import StageError
from harness.schema.settings import DEFAULT_BATCH, OF_A_SERVER, PRIORITIES, RunSettings
from harness.system import files, host

_NICE = {1: -5, 2: -10, 3: -20}
_OPENMP = (b"GOMP_parallel", b"__kmpc_fork_call")


@dataclass(frozen=True)
class Limits:
    cores: int
    cpus: frozenset[int] | None
    """The CPUs that this process may run on. `None` where threads cannot be pinned."""
    lowest_nice: int
    lockable_bytes: float
    openmp: bool
    model_bytes: int
    has_experts: bool


def find_limits(run: RunSettings, cpu_libraries: list[Path], model_bytes: int, has_experts: bool) -> Limits:
    lockable, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    nice = resource.getrlimit(resource.RLIMIT_NICE)[0] if sys.platform == "linux" else 20
    locks_anything = lockable == resource.RLIM_INFINITY or host.has_capability("ipc_lock")
    return Limits(
        cores=host.usable_cores(),
        cpus=frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
        lowest_nice=-20 if nice == resource.RLIM_INFINITY or host.has_capability("sys_nice") else 20 - nice,
        lockable_bytes=float("inf") if locks_anything else lockable,
        openmp=run.poll is not None and any(files.holds(each, call) for each in cpu_libraries for call in _OPENMP),
        model_bytes=model_bytes,
        has_experts=has_experts,
    )


def warn_about_ineffective_settings(run: RunSettings, limits: Limits) -> Iterator[str]:
    """Yield a warning for each such setting. Raises `StageError` for a mask with CPUs that we may not use."""
    yield from _of_the_cpus(run, limits)
    if run.priority and _NICE.get(PRIORITIES[run.priority], 20) < limits.lowest_nice:
        yield f"run.priority {run.priority} needs a privilege that this user lacks (CAP_SYS_NICE)."
    if run.mlock and limits.lockable_bytes < limits.model_bytes:
        yield "run.mlock cannot lock the whole model: raise `ulimit -l`."
    if run.poll is not None and limits.openmp:
        yield "run.poll has no effect on a build with OpenMP. Build with GGML_OPENMP=OFF, or set OMP_WAIT_POLICY."
    if run.cpu_moe and not limits.has_experts:
        yield "run.cpu_moe has no effect: the model has no experts."
    if (run.batch or 0) > run.context:
        yield "run.batch is cut down to the context."
    if (run.micro_batch or 0) > (run.batch or DEFAULT_BATCH):
        yield "run.micro_batch is cut down to the batch."


def without_a_server(run: RunSettings) -> Iterator[str]:
    for name in OF_A_SERVER:
        if getattr(run, name) is not None:
            yield f"run.{name} has no effect without a `server` section."


def _of_the_cpus(run: RunSettings, limits: Limits) -> Iterator[str]:
    mask = int(run.cpu_mask or "0", 16)
    named = {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}
    if named and limits.cpus is None:
        yield "run.cpu_mask has no effect on this system."
    elif foreign := sorted(named - (limits.cpus or set())):
        summary = f"run.cpu_mask names CPU {foreign[0]}, on which this process may not run"
        raise StageError("usage", "run", summary, "`taskset -p $$` prints the mask that it may use.")
    if run.cpu_strict and not named:
        yield "run.cpu_strict has no effect without run.cpu_mask."
    cores = min(limits.cores, len(named) or limits.cores)
    for name in ("threads", "batch_threads"):
        if (threads := getattr(run, name) or 0) > cores:
            yield f"run.{name} is {threads}, and only {cores} can run at once here."
