"""Compare a cached source tree with its commit, by content.

`git status` is not used: the index, filters and the repository's config can each hide an edit from it.
"""

import ast
import hashlib
import os
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from harness.builds.git import git
from harness.system import files

_CLEAN_FILE = ".git/llama-harness-clean"
# Two writes within one tick of a file system's clock leave the same timestamps.
_TICK_NANOSECONDS = 2 * 10**9
_LINK_MODE = "120000"


def changed_files(tree: Path, commit: str) -> list[str]:
    """Return the files that were edited, added or removed. Raises `UnavailableError` if the commit cannot be read.

    A tree that was found clean is not read again until a file's inode, size, mtime or ctime changes.
    """
    started = time.time_ns()
    found = dict(_walk(str(tree), ""))
    state = _digest(commit, found)
    if state == files.read_fact(tree / _CLEAN_FILE):
        return []
    wanted = _blobs(tree, commit)
    same = {name for name in found.keys() & wanted.keys() if _matches(tree / name, found[name], *wanted[name])}
    changed = sorted((found.keys() | wanted.keys()) - same)
    if not changed and all(each.st_ctime_ns < started - _TICK_NANOSECONDS for each in found.values()):
        with suppress(OSError):  # the tree may be another user's
            files.write_text(tree / _CLEAN_FILE, state)
    return changed


def _walk(folder: str, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            if name == ".git" or entry.name == ".DS_Store":
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path, f"{name}/")
            else:
                yield name, entry.stat(follow_symlinks=False)


def _digest(commit: str, found: Mapping[str, os.stat_result]) -> str:
    facts = sorted(
        (name, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in found.items()
    )
    return hashlib.sha256(ascii((commit, facts)).encode()).hexdigest()


def _blobs(tree: Path, commit: str) -> dict[str, tuple[str, str]]:
    """Return the mode and the object id of each file in the commit."""
    blobs = {}
    for entry in git("--git-dir", ".git", "ls-tree", "-r", commit, cwd=tree).splitlines():
        facts, _, name = entry.partition("\t")
        if name.startswith('"'):  # git quotes an unusual name as C does
            name = os.fsdecode(ast.literal_eval(f"b{name}"))
        mode, kind, object_id = facts.split()
        if kind == "blob" and name.rpartition("/")[2] != ".DS_Store":
            blobs[name] = mode, object_id
    return blobs


def _matches(path: Path, found: os.stat_result, mode: str, object_id: str) -> bool:
    digest = hashlib.sha1(b"blob %d\0" % found.st_size, usedforsecurity=False)
    if stat.S_ISLNK(found.st_mode) and mode == _LINK_MODE:
        digest.update(os.readlink(bytes(path)))  # noqa: PTH115 (a Path would normalise the target)
    elif stat.S_ISREG(found.st_mode):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest() == object_id and (stat.S_ISREG(found.st_mode) or mode == _LINK_MODE)
