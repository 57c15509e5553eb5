"""Files to lock with flock, on any file system and for any user."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.system.progress import Progress


@contextmanager
def opened_for_locking(path: Path | str) -> Iterator[int]:
    """Open a lock file, creating it if need be.

    NFS gives a shared lock only to a reader of the file, and an exclusive lock only to a writer. So the file, which
    stays empty, is open to all for both.
    """
    # Under /tmp, another user's file can be opened, but not with O_CREAT.
    if not os.path.lexists(path):
        with suppress(FileExistsError):
            made = os.open(path, os.O_CREAT | os.O_EXCL, 0o666)
            with suppress(OSError):  # a file system without permissions
                os.fchmod(made, 0o666)
            os.close(made)
    file = os.open(path, (os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY) | os.O_NONBLOCK)
    try:
        yield file
    finally:
        os.close(file)


def try_lock(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def wait_for_lock(file: int, mode: int, title: str, progress: Progress) -> None:
    if not try_lock(file, mode):
        with progress.step(title):
            fcntl.flock(file, mode)
