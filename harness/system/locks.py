"""Locks for the whole host: a measurement has it alone, and a GPU serves one cell at a time."""

import fcntl
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from harness.system.cache import wait_for_lock
from harness.system.progress import Progress

# Not under TMPDIR or the cache, which differ between the users and jobs of one host.
_PATH = "/tmp/llama-harness.lock"
# Within a Slurm job, each job's first GPU is number 0.
_CHOOSING_GPUS = ("SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def reserve_host(progress: Progress) -> AbstractContextManager[None]:
    return _holding(fcntl.LOCK_EX, "Waiting for other builds and measurements on this host", progress)


def share_host(progress: Progress) -> AbstractContextManager[None]:
    """For work that would disturb a measurement. Neither block may hold another."""
    return _holding(fcntl.LOCK_SH, "Waiting for a measurement on this host", progress)


@contextmanager
def gpu_turn(env: Mapping[str, str], progress: Progress) -> Iterator[None]:
    """A cell that names no GPUs may use all of them."""
    names = re.findall(r"[\w-]{1,60}", next(filter(None, map(env.get, _CHOOSING_GPUS)), ""))
    title = "Waiting for another cell to leave the GPU"
    with ExitStack() as held:
        held.enter_context(_holding(fcntl.LOCK_SH if names else fcntl.LOCK_EX, title, progress, ".gpus"))
        for name in sorted(set(names)):
            held.enter_context(_holding(fcntl.LOCK_EX, title, progress, f".gpu-{name}"))
        yield


@contextmanager
def _holding(mode: int, title: str, progress: Progress, suffix: str = "") -> Iterator[None]:
    path = (os.environ.get("LLAMA_HARNESS_LOCK") or _PATH) + suffix
    with _opened(path) as lock:
        # A measurement that waits keeps the gate, so that builds which start later cannot starve it.
        with _opened(f"{path}.gate") as gate:
            wait_for_lock(gate, fcntl.LOCK_EX, title, progress)
            wait_for_lock(lock, mode, title, progress)
        yield


@contextmanager
def _opened(path: str) -> Iterator[int]:
    # Under /tmp, another user's file can be read but not opened for creation.
    with suppress(FileExistsError):
        made = os.open(path, os.O_CREAT | os.O_EXCL, 0o444)
        os.fchmod(made, 0o444)
        os.close(made)
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield file
    finally:
        os.close(file)
