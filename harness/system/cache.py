"""Where sources and builds are kept, and the locks that let several runs share them."""

import atexit
import fcntl
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from harness.system.locks import opened_for_locking, try_lock, wait_for_lock
from harness.system.progress import Progress


def root() -> Path:
    chosen = os.environ.get("LLAMA_HARNESS_CACHE")
    return (Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("llama-harness")).resolve()


def folder(name: str) -> Path:
    path = root() / name
    path.mkdir(parents=True, exist_ok=True)
    return path


def entry(kind: str, name: str) -> Path:
    """Return the path for a thing that can be made again. If a read-only cache lacks it, the path is temporary."""
    path = root() / kind / name
    if not path.exists() and _is_read_only(path):
        path = _temporary_folder() / kind / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _is_read_only(path: Path) -> bool:
    return not os.access(next(filter(os.path.exists, path.parents)), os.W_OK)


@functools.cache
def _temporary_folder() -> Path:
    path = Path(tempfile.mkdtemp(prefix="llama-harness-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


@contextmanager
def making(entry: Path, progress: Progress) -> Iterator[None]:
    """Be the only process that creates or changes a cache entry. A process that can only read waits for that one."""
    with _lock_file(entry, "make") as file:
        if file is not None:
            mode = fcntl.LOCK_SH if _is_read_only(entry) else fcntl.LOCK_EX
            wait_for_lock(file, mode, f"Waiting for another run to finish {entry.name}", progress)
        yield


@contextmanager
def using(entry: Path) -> Iterator[None]:
    """Prevent `clean` from removing an entry. Any number of processes may hold this."""
    with _lock_file(entry, "use") as file:
        if file is not None:
            fcntl.flock(file, fcntl.LOCK_SH)
        yield


@contextmanager
def unused(entry: Path) -> Iterator[bool]:
    """Yield whether nobody is using an entry, and keep it so until the block ends."""
    with _lock_file(entry, "use") as file:
        yield file is None or try_lock(file, fcntl.LOCK_EX)


@contextmanager
def _lock_file(entry: Path, suffix: str) -> Iterator[int | None]:
    """Yield None for an entry that is this process's own, or that is in a read-only cache without a lock file."""
    path = root() / "locks" / f"{entry.name}.{suffix}"
    if not entry.is_relative_to(root()) or (_is_read_only(entry) and not os.access(path, os.R_OK)):
        yield None
        return
    folder("locks")
    with opened_for_locking(path) as file:
        yield file
