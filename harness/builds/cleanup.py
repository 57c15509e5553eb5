"""List and remove cached builds, sources and derived models. Files that a user put among them are kept."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from harness.backends import BACKENDS
from harness.builds.git import UnavailableError
from harness.builds.tree_changes import changed_files
from harness.errors import UsageError
from harness.schema.cache import Entry, Kind
from harness.system import cache

# The cache may be a folder that holds other things too. Only entries with these names are listed or removed.
_OUR_NAMES: dict[Kind, str] = {
    "build": rf"({'|'.join(BACKENDS)})-[0-9a-f]{{12}}-[0-9a-f]{{12}}",
    "source": r"[0-9a-f]{40}",
    "derived": r"(download|unpack|convert|quantize)-[0-9a-f]{24}",
    "pack": r"pack-[0-9a-f]{12}",
    "history": r"history-[0-9a-f]{12}",
}
_FOLDERS: dict[Kind, str] = {
    "build": "builds",
    "source": "sources",
    "derived": "derived",
    "history": "histories",
    "pack": "packs",
}
_MODEL_SUFFIXES = (".gguf", ".safetensors")
_MODEL_MAGIC = (b"GGUF", b"tjgg", b"lmgg", b"fmgg")


def entries(describe: Callable[[Path], str | None]) -> list[Entry]:
    """List the cache. `describe` returns the name of the model in a derived model's folder."""
    return [
        Entry(
            name=path.name,
            kind=kind,
            path=str(path),
            bytes=sum(_size(file) for file in _walk(path)),
            modified=datetime.fromtimestamp(int(path.stat().st_mtime), UTC),
            model=describe(path) if kind == "derived" else None,
        )
        for kind, pattern in _OUR_NAMES.items()
        for path in sorted((cache.root() / _FOLDERS[kind]).glob("*"))
        if re.fullmatch(pattern, path.name) and path.is_dir() and not path.is_symlink()
    ]


def select(known: Sequence[Entry], prefixes: Sequence[str]) -> list[Entry]:
    for prefix in prefixes:
        if not prefix or not any(entry.name.startswith(prefix) for entry in known):
            raise UsageError(f"nothing in the cache starts with {prefix!r}", "`llama-harness clean` lists the names.")
    return [entry for entry in known if entry.name.startswith(tuple(prefixes))]


def remove(entry: Entry, own_files: Callable[[Path], set[Path]]) -> Entry:
    """Remove an entry unless it is in use. `own_files` lists what the harness wrote in a derived model's folder."""
    path = Path(entry.path)
    with cache.unused(path) as free:
        if not free:
            return entry.model_copy(update={"state": "in use"})
        if entry.kind == "derived":
            own = own_files(path)
            left = _remove(path, keep=lambda file: file not in own)
        else:
            left = _remove_source(path) if entry.kind == "source" else remove_but_models(path)
        if left:
            # Move the kept files away, so that the next fetch or build starts from nothing.
            aside = path.rename(path.with_name(f"kept-from-{path.name}-{datetime.now(UTC):%Y%m%d%H%M%S}"))
            left = [aside / kept.relative_to(path) for kept in left]
    return entry.model_copy(update={"state": "removed", "set_aside": tuple(map(str, left))})


def remove_but_models(folder: Path) -> list[Path]:
    return _remove(folder, keep=_is_model)


def _remove_source(tree: Path) -> list[Path]:
    """Remove the commit's own files, including its vocabulary files. Keep those that were edited or added."""
    try:
        changed = {tree / name for name in changed_files(tree, tree.name)}
    except UnavailableError:
        return _remove(tree, keep=lambda path: _is_model(path) and not path.name.startswith("ggml-vocab-"))
    return _remove(tree, keep=lambda path: path in changed)


def _is_model(path: Path) -> bool:
    if path.suffix.lower() in _MODEL_SUFFIXES:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in _MODEL_MAGIC


def _remove(folder: Path, keep: Callable[[Path], bool]) -> list[Path]:
    """Remove a folder, except for the files to keep, and return those."""
    left = []
    for path in _walk(folder):
        if path.is_dir() and not path.is_symlink():
            with suppress(OSError):  # not empty
                path.rmdir()
        elif keep(path):
            left.append(path)
        else:
            path.unlink()
    with suppress(OSError):
        folder.rmdir()
    return left


def _walk(folder: Path) -> Iterator[Path]:
    """Yield every path, with contents before their folders. Links are not followed."""
    for parent, folders, names in os.walk(folder, topdown=False):
        yield from (Path(parent, name) for name in (*names, *folders))


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):  # a running build removed it
        return path.lstat().st_size
    return 0
