"""Where sources and builds are kept, and the locks that let several runs share them."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from harness.system.progress import Progress


def root() -> Path:
    chosen = os.environ.get("LLAMA_HARNESS_CACHE")
    return (Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("llama-harness")).resolve()


def folder(name: str) -> Path:
    path = root() / name
    path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def making(entry: Path, progress: Progress) -> Iterator[None]:
    """Be the only process that creates or changes a cache entry."""
    with (folder("locks") / f"{entry.name}.make").open("a") as file:
        wait_for_lock(file.fileno(), fcntl.LOCK_EX, f"Waiting for another run to finish {entry.name}", progress)
        yield


def wait_for_lock(file: int, mode: int, title: str, progress: Progress) -> None:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        with progress.step(title):
            fcntl.flock(file, mode)


@contextmanager
def using(entry: Path) -> Iterator[None]:
    """Prevent `clean` from removing an entry. Any number of processes may hold this."""
    with _use_file(entry).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


@contextmanager
def unused(entry: Path) -> Iterator[bool]:
    """Yield whether nobody is using an entry, and keep it so until the block ends."""
    with _use_file(entry).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            free = True
        except BlockingIOError:
            free = False
        yield free


def _use_file(entry: Path) -> Path:
    return folder("locks") / f"{entry.name}.use"
