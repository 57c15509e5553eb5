"""An archive's files in the cache. They are used again only while each has the hash that it was unpacked with."""

import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.errors import StageError, UsageError
from harness.models.derived import need_room
from harness.schema.build import Artifact
from harness.system import cache, files, tar_files, zip_files
from harness.system.progress import Progress
from harness.system.tar_files import ArchiveError

MAX_MEMBERS = 10_000
MAX_BYTES = 16 << 30
_STAMP = ".llama-harness-files.json"
_LONGEST_NAME = 255


@dataclass(frozen=True)
class ArchiveFile:
    path: Path
    sha256: str
    signature: tuple[int, ...] | None

    @classmethod
    def of(cls, path: Path) -> "ArchiveFile":
        signature = files.signature(path)
        return cls(path, files.sha256(path), signature)

    def has(self, is_wanted: Callable[[str], bool]) -> bool:
        """Whether a member has such a name. Raises `UsageError` if the archive cannot be read that far."""
        try:
            return any(map(is_wanted, (zip_files if is_zip(self.path) else tar_files).names(self.path, MAX_MEMBERS)))
        except ArchiveError as error:
            raise UsageError(f"{self.path.name} cannot be read: {error}", "Copy the file again.") from None

    def extract(self, folder: Path, progress: Progress) -> None:
        written = 0

        def need(size: int) -> None:
            nonlocal written
            if (written := written + size) > MAX_BYTES:
                raise ArchiveError(f"it holds over {MAX_BYTES >> 30} GiB")
            need_room(folder.parent, size, self.path.name)

        try:
            reader = zip_files if is_zip(self.path) else tar_files
            reader.extract(self.path, folder, max_members=MAX_MEMBERS, need_room=need)
            if files.signature(self.path) != self.signature:
                raise ArchiveError("it changed after it was hashed")
        except ArchiveError as error:
            hint = "Copy it again."
            raise StageError("source", "build", f"{self.path.name} cannot be unpacked: {error}", hint) from None
        if reader is zip_files:
            _restore_links(folder)


def is_archive(path: Path) -> bool:
    return path.is_file() and (is_zip(path) or tar_files.is_tar(path))


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK" or (path.suffix.lower() == ".zip" and zipfile.is_zipfile(file))


@contextmanager
def unpacked(artifact: Artifact, extract: Callable[[Path, Progress], None], progress: Progress) -> Iterator[Path]:
    folder = cache.entry("packs", artifact.cache_name)
    with cache.using(folder):
        with cache.making(folder, progress):
            if files.read_fact(folder / _STAMP) != _stamp(artifact, folder):
                if (folder / _STAMP).exists():
                    progress.notice(f"The unpacked files of {artifact.name} have changed. Unpacking it again.")
                shutil.rmtree(folder, ignore_errors=True)
                with progress.step(f"Unpacking {artifact.name}"):
                    extract(folder, progress)
                files.write_text(folder / _STAMP, _stamp(artifact, folder))
        yield folder


def _stamp(artifact: Artifact, folder: Path) -> str:
    paths = (Path(parent, name) for parent, folders, names in os.walk(folder) for name in (*folders, *names))
    found = {
        str(path.relative_to(folder)): str(path.readlink()) if path.is_symlink() else files.sha256(path)
        for path in paths
        if path != folder / _STAMP and (path.is_symlink() or path.is_file())
    }
    return json.dumps([artifact.sha256, found], sort_keys=True)


def _restore_links(folder: Path) -> None:
    """A zip may leave out a library's links, or store each as a small file with its target's name."""
    from harness.builds.host_needs import read_elf  # imports pyelftools

    libraries = [path for path in sorted(folder.rglob("lib*.[sd][oy]*")) if path.is_file() and not path.is_symlink()]
    for path in libraries:
        target = files.read_fact(path) if path.stat().st_size <= _LONGEST_NAME else ""
        if path.parent / target in libraries and target != path.name and "/" not in target:
            path.unlink()
            path.symlink_to(target)
        elif (elf := read_elf(path)) and elf.soname and "/" not in elf.soname:
            with suppress(FileExistsError):
                (path.parent / elf.soname).symlink_to(path.name)
