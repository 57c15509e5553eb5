"""Locks for the whole host: nothing else runs during a measurement, and a GPU serves one cell at a time."""

import fcntl
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

from harness.system import lock_holders
from harness.system.lock_files import opened_for_locking, try_lock, wait_for_lock
from harness.system.progress import Progress

# Not under TMPDIR or the cache, which differ between the users and jobs of one host.
_PATH = "/tmp/llama-harness.lock"
# Within a Slurm job, each job's first GPU is number 0.
_CHOOSING_GPUS = ("SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def reserve_host(progress: Progress) -> AbstractContextManager[None]:
    return _holding(fcntl.LOCK_EX, "Waiting for other builds and measurements on this host", progress)


def share_host(progress: Progress) -> AbstractContextManager[None]:
    """Hold off measurements during work that would disturb them. Do not nest this with `reserve_host`."""
    return _holding(fcntl.LOCK_SH, "Waiting for a measurement on this host", progress)


@contextmanager
def gpu_turn(env: Mapping[str, str], progress: Progress) -> Iterator[None]:
    """Lock the GPUs that `env` names, or all GPUs if it names none."""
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
    gate = f"{path}.gate"

    def describe() -> str:
        holders, waiters = lock_holders.describe(path), lock_holders.describe(gate)
        return title + (f". Held by {holders}" if holders else "") + (f". Next is {waiters}" if waiters else "")

    with opened_for_locking(path) as lock_file, ExitStack() as held:
        # A measurement that waits keeps the gate, so that builds which start later cannot starve it.
        with opened_for_locking(gate) as gate_file:
            if not try_lock(gate_file, fcntl.LOCK_EX):
                wait_for_lock(gate_file, fcntl.LOCK_EX, describe(), progress)
            if not try_lock(lock_file, mode):
                waiting = describe()
                with lock_holders.announce(gate):
                    wait_for_lock(lock_file, mode, waiting, progress)
            held.enter_context(lock_holders.announce(path))
        yield
