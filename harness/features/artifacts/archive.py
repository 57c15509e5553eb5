"""A tar or zip archive with llama.cpp's programs somewhere in it, and any archives of libraries that go with it."""

import filecmp
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from harness.builds.binaries import is_binary, is_program, starts_with
from harness.errors import StageError, UsageError
from harness.features.artifacts.base import Installation, Request
from harness.features.artifacts.folder import ELSEWHERE, NO_PROGRAM, STARTING, Folder, folders_of_programs, programs_in
from harness.features.artifacts.pack import is_pack, open_pack
from harness.features.artifacts.unpacked import ArchiveFile, unpacked
from harness.schema.build import Artifact, hash_of_parts
from harness.schema.record import SubjectKind
from harness.system import tar_files
from harness.system.progress import Progress


@dataclass(frozen=True)
class Archive:
    files: tuple[ArchiveFile, ...]
    """The one with the programs is first."""
    kind: SubjectKind = "archive"

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "Archive":
        files = sorted({each.sha256: each for each in map(ArchiveFile.of, paths)}.values(), key=lambda f: f.sha256)
        holders = [each for each in files if each.has(lambda name: PurePosixPath(name).name in STARTING)]
        if not holders:
            hint = "Give an archive of llama.cpp's programs for this system. A wheel goes in --wheel."
            raise UsageError(f"{' + '.join(path.name for path in paths)} has {NO_PROGRAM}", hint)
        if len(holders) > 1:
            summary = f"both {holders[0].path.name} and {holders[1].path.name} hold llama.cpp's programs"
            raise UsageError(summary, "Give one of them. Further archives may only add libraries.")
        return cls((*holders, *(each for each in files if each not in holders)))

    @property
    def artifact(self) -> Artifact:
        name, digest = " + ".join(f.path.name for f in self.files), hash_of_parts(f.sha256 for f in self.files)
        has_twins = len({each.path.name for each in self.files}) < len(self.files)
        parts = {f"{f.sha256[:8]}/" * has_twins + f.path.name: f.sha256 for f in self.files if len(self.files) > 1}
        return Artifact(kind="archive", name=name, sha256=digest, parts=parts)

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        with unpacked(self.artifact, self._extract, progress) as root:
            folder = self._folder_of_programs(root)
            if is_pack(folder):
                yield open_pack(folder.parent, request.recipe, progress)
                return
            progress.notice(ELSEWHERE)
            others = [path for path in folder.iterdir() if is_program(path.name) and starts_with(path, b"\x7fELF")]
            adopted = Folder.of(programs_in(folder), self.artifact.name, within=root)
            yield Installation(adopted.binaries(request.recipe.backend, progress, others))

    def _extract(self, root: Path, progress: Progress) -> None:
        self.files[0].extract(root, progress)
        for file in self.files[1:]:
            try:
                file.extract(own := root.with_name(f".{root.name}-part"), progress)
                with tar_files.reporting_damage():
                    _add(own, root, self._folder_of_programs(root))
            except tar_files.ArchiveError as error:
                summary = f"{file.path.name} does not go with {self.files[0].path.name}: {error}"
                raise StageError("source", "build", summary, "Give the archives of one release.") from None
            finally:
                shutil.rmtree(own, ignore_errors=True)

    def _folder_of_programs(self, root: Path) -> Path:
        if len(found := folders_of_programs(root)) != 1:
            places = " and ".join(f"{each.relative_to(root.resolve())}/" for each in found[:3]) or "no folder"
            hint = "Unpack it, and give --bin-dir one of its folders."
            raise StageError("source", "build", f"{self.artifact.name} has programs in {places}", hint)
        return found[0]


def _add(part: Path, root: Path, programs: Path) -> None:
    """Put an archive's files beside the programs, as llama.cpp's CUDA runtime needs, unless it shares their tree."""
    tops, into = list(part.iterdir()), programs.relative_to(root.resolve())
    if any(top.is_dir() and (top.name in ("lib", "lib64") or (root / top.name).is_dir()) for top in tops):
        into = Path()
    else:
        part = min((each.parent for each in part.rglob("lib*.[sd][oy]*")), key=lambda at: len(at.parts), default=part)
    for path in sorted(each for each in part.rglob("*") if each.is_symlink() or each.is_file()):
        name = str(into / path.relative_to(part))
        if os.path.lexists(root / name):
            if is_binary(path) and not ((root / name).is_file() and filecmp.cmp(path, root / name, shallow=False)):
                raise tar_files.ArchiveError(f"each has another {path.name}")
        elif path.is_symlink():
            tar_files.make_link(root, name, str(path.readlink()))
        else:
            tar_files.place_for(root, name).hardlink_to(path)
