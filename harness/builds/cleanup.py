"""List and remove cached builds, sources and derived models. Files that a user put among them are kept."""

import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from harness.backends import BACKENDS
from harness.builds.binaries import starts_with
from harness.builds.git import UnavailableError
from harness.builds.tree_changes import changed_files
from harness.errors import UsageError
from harness.schema.printed import CacheEntry, CacheKind
from harness.system import cache

# The cache may be a folder that holds other things too. Only entries with these names are listed or removed.
_FOLDERS_AND_NAMES: dict[CacheKind, tuple[str, str]] = {
    "build": ("builds", rf"({'|'.join(BACKENDS)})-[0-9a-f]{{12}}-[0-9a-f]{{12}}"),
    "source": ("sources", r"[0-9a-f]{40}"),
    "derived": ("derived", r"(download|unpack|convert|imatrix|quantize)-[0-9a-f]{24}"),
    "pack": ("packs", r"pack-[0-9a-f]{12}"),
    "history": ("histories", r"history-[0-9a-f]{12}"),
    "bundle": ("bundles", r"source-[0-9a-f]{40}|wheels-\w+-\w+-[\d.]+-[0-9a-f]{12}"),
}
_REMOVING = ".removing-"
_MODEL_SUFFIXES = (".gguf", ".safetensors")
_MODEL_MAGIC = (b"GGUF", b"tjgg", b"lmgg", b"fmgg")


def entries(describe: Callable[[Path], str | None]) -> list[CacheEntry]:
    """List the cache. `describe` returns the name of the model in a derived model's folder."""
    return [
        CacheEntry(
            name=path.name,
            kind=kind,
            path=str(path),
            bytes=sum(_size(file) for file in _walk(path)),
            modified=datetime.fromtimestamp(int(path.stat().st_mtime), UTC),
            model=describe(path) if kind == "derived" else None,
        )
        for kind, (folder, pattern) in _FOLDERS_AND_NAMES.items()
        for path in sorted((cache.root() / folder).glob("*"))
        if re.fullmatch(pattern, path.name) and _is_folder(path)
    ]


def select(known: Sequence[CacheEntry], prefixes: Sequence[str]) -> list[CacheEntry]:
    for prefix in prefixes:
        if not prefix or not any(entry.name.startswith(prefix) for entry in known):
            raise UsageError(f"nothing in the cache starts with {prefix!r}", "`llama-harness clean` lists the names.")
    return [entry for entry in known if entry.name.startswith(tuple(prefixes))]


def remove(entry: CacheEntry, own_files: Callable[[Path], set[Path]]) -> CacheEntry:
    """Remove an entry unless it is in use. `own_files` lists what the harness wrote in a derived model's folder."""
    path = Path(entry.path)
    with cache.unused(path) as free:
        if not free:
            return entry.model_copy(update={"state": "in use"})
        keep = _what_to_keep(entry, own_files)
        kept = [file for file in _walk(path) if not _is_folder(file) and keep(file)]
        name = f"{path.name}-{datetime.now(UTC):%Y%m%d%H%M%S}"
        left = [path.with_name(f"kept-from-{name}") / file.relative_to(path) for file in kept]
        for file, aside in zip(kept, left, strict=True):
            aside.parent.mkdir(parents=True, exist_ok=True)
            file.rename(aside)
        # The rename comes first, so that a kill leaves no half of an entry for the next run to find.
        path.rename(path.with_name(f"{_REMOVING}{uuid.uuid4().hex}"))
    finish_removals()
    return entry.model_copy(update={"state": "removed", "set_aside": tuple(map(str, left))})


def finish_removals() -> None:
    """Delete the entries that were renamed for removal, also by a `clean` that was killed."""
    for folder, _ in _FOLDERS_AND_NAMES.values():
        for path in (cache.root() / folder).glob(f"{_REMOVING}*"):
            _remove(path, keep=lambda _: False)


def remove_but_models(folder: Path) -> None:
    _remove(folder, keep=_is_model)


def _what_to_keep(entry: CacheEntry, own_files: Callable[[Path], set[Path]]) -> Callable[[Path], bool]:
    """Of a source tree, keep the files that were edited or added, and not the commit's own vocabulary files."""
    folder = Path(entry.path)
    if entry.kind == "derived":
        own = own_files(folder)
        return lambda path: path not in own
    if entry.kind != "source":
        return _is_model
    try:
        changed = {folder / name for name in changed_files(folder, folder.name)}
    except UnavailableError:
        return lambda path: _is_model(path) and not path.name.startswith("ggml-vocab-")
    return lambda path: path in changed


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_model(path: Path) -> bool:
    return path.suffix.lower() in _MODEL_SUFFIXES or starts_with(path, *_MODEL_MAGIC)


def _remove(folder: Path, keep: Callable[[Path], bool]) -> None:
    """Remove a folder, except for the files to keep."""
    for path in _walk(folder):
        if _is_folder(path):
            with suppress(OSError):  # not empty
                path.rmdir()
        elif not keep(path):
            path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _walk(folder: Path) -> Iterator[Path]:
    """Yield every path, with contents before their folders. Links are not followed."""
    for parent, folders, names in os.walk(folder, topdown=False):
        yield from (Path(parent, name) for name in (*names, *folders))


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):  # a running build removed it
        return path.lstat().st_size
    return 0
