"""A tar or zip archive with llama.cpp's programs somewhere in it. It may be a pack."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from harness.builds.binaries import is_program
from harness.errors import StageError, UsageError
from harness.schema.artifact import Artifact
from harness.schema.record import SubjectKind
from harness.subjects.base import Installation, Request
from harness.subjects.folder import ANSWERING, ELSEWHERE, Folder, programs_in
from harness.subjects.pack import is_pack, open_pack
from harness.subjects.unpacked import ArchiveFile, unpacked
from harness.system.progress import Progress


@dataclass(frozen=True)
class Archive:
    file: ArchiveFile
    kind: SubjectKind = "archive"

    @classmethod
    def of(cls, path: Path) -> "Archive":
        if not (file := ArchiveFile.of(path)).has(lambda name: PurePosixPath(name).name in ANSWERING):
            hint = "Give an archive of llama.cpp's programs for this system. A wheel goes in --wheel."
            raise UsageError(f"{path.name} has no {' and no '.join(ANSWERING)}", hint)
        return cls(file)

    @property
    def artifact(self) -> Artifact:
        return Artifact(kind="archive", name=self.file.path.name, sha256=self.file.sha256)

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        with unpacked(self.artifact, self.file.extract, progress) as root:
            folder = self._folder_of_programs(root)
            if is_pack(folder):
                yield open_pack(folder.parent, request.recipe, progress)
                return
            progress.notice(ELSEWHERE)
            others = [path for path in folder.iterdir() if is_program(path.name) and _is_elf(path)]
            adopted = Folder.of(programs_in(folder), self.artifact.name, within=root)
            yield Installation(adopted.binaries(request.recipe.backend, progress, others))

    def _folder_of_programs(self, root: Path) -> Path:
        found = sorted({path.resolve().parent for name in ANSWERING for path in root.rglob(name) if path.is_file()})
        if len(found) != 1 or not programs_in(found[0]):
            places = " and ".join(f"{each.relative_to(root.resolve())}/" for each in found[:3]) or "no folder"
            hint = "Unpack it, and give --bin-dir one of its folders."
            raise StageError("source", "build", f"{self.artifact.name} has programs in {places}", hint)
        return found[0]


def _is_elf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
