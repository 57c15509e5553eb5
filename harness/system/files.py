"""Small file operations: hashing, reading system facts, and writing that cannot leave half a file."""

import errno
import hashlib
import mmap
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

_CHUNK = 1 << 20
_HASHED_AT_ONCE = 4
_LEAST_FREE_BYTES = 1 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def sha256(path: Path, on_bytes: Callable[[int], None] = lambda count: None) -> str:
    """Hash a file in flat memory. `on_bytes` is called with the number of bytes read so far."""
    digest = hashlib.sha256()
    with path.open("rb") as file, ThreadPoolExecutor(1) as reader:
        chunk = file.read(_CHUNK)
        while len(chunk) == _CHUNK:  # a small file starts no thread
            following = reader.submit(file.read, _CHUNK)
            digest.update(chunk)
            chunk = following.result()
            on_bytes(file.tell())
        digest.update(chunk)
    return digest.hexdigest()


def sha256_of_each(paths: Iterable[Path]) -> Iterator[str]:
    """Hash several files side by side."""
    with ThreadPoolExecutor(_HASHED_AT_ONCE) as pool:
        yield from pool.map(sha256, paths)


def signature(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes when the file is written to, replaced or removed."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def read_fact(path: Path) -> str:
    """Read a small system file, such as one under /proc or /sys. Return "" if this system does not have it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def raise_if_full(folder: Path, said: str = "") -> None:
    """Raise if a program failed because the disk of `folder` is full.

    Its output, `said`, is searched too, because the program may have removed the file that filled the disk.
    """
    disk, full = os.statvfs(folder), os.strerror(errno.ENOSPC)
    is_writable = disk.f_blocks and not disk.f_flag & os.ST_RDONLY
    if full in said or (is_writable and disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES):
        raise OSError(errno.ENOSPC, full, str(folder))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds. An error names `path`."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if str(error.filename) == str(scratch) or (error.errno in _NO_ROOM and not error.filename):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")


def holds(path: Path, *parts: bytes) -> bool:
    """Whether a regular file can be read, and has all of these parts."""
    with suppress(OSError, ValueError):  # an empty file cannot be mapped
        if path.is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                return all(data.find(part) >= 0 for part in parts)
    return False
