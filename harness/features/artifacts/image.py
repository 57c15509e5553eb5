"""A container image with llama.cpp's programs somewhere in it."""

import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from harness.builds.binaries import Binaries, hash_binaries, is_binary
from harness.errors import StageError
from harness.features.artifacts.base import Installation, Request
from harness.features.artifacts.folder import (
    ELSEWHERE,
    NO_PROGRAM,
    PROGRAMS,
    describe,
    folders_of_programs,
    libraries_in,
    programs_in,
)
from harness.features.artifacts.unpacked import unpacked
from harness.launchers.container import Container
from harness.parsers.device_names import is_llama_library
from harness.recipe.system_config import SYSTEM_CONFIG, check_image
from harness.schema.build import APP, CLI, SERVER, Artifact, Image
from harness.schema.recipe import Recipe
from harness.schema.record import SubjectKind
from harness.system import environment, tar_files
from harness.system.containers import Engine
from harness.system.progress import Progress

_MAX_MEMBERS = 5_000_000
_SHELLS = ("bin/sh", "usr/bin/sh")
_HAS_SHELL = ".has-shell"


@dataclass(frozen=True)
class ContainerImage:
    engine: Engine
    image: Image
    kind: SubjectKind = "image"

    @property
    def artifact(self) -> Artifact:
        shown = self.image.model_copy(update={"env": environment.steering(self.image.env)})
        return Artifact(kind="image", name=self.image.name, sha256=self.image.id, image=shown)

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        recipe = request.recipe
        with self.files(recipe, progress) as root:
            progress.notice(ELSEWHERE)
            programs = programs_in(folder := self._folder_of_programs(root))
            libraries = {path.name: path for path in sorted(root.rglob("lib*")) if is_binary(path)}
            libraries |= libraries_in([folder])
            found, top = programs | libraries, root.resolve()
            hashes = hash_binaries(found, progress)
            build = describe(recipe.backend, hashes, "/" / folder.relative_to(top), libraries.values(), needs=None)
            paths = {name: "/" / path.resolve().relative_to(top) for name, path in found.items()}
            # llama-cli is driven through a shell, which the smallest images lack.
            unusable = (CLI,) if programs.keys() & {SERVER, APP} and not (root / _HAS_SHELL).exists() else ()
            yield Installation(Binaries(None, build, self.launcher(recipe), paths, unusable=unusable))

    @contextmanager
    def files(self, recipe: Recipe, progress: Progress) -> Iterator[Path]:
        """Yield a folder with the image's llama.cpp files, once its own settings are known to defeat no check."""
        with unpacked(self.artifact, self._extract, progress) as root:
            check_image(recipe, self.image, root / SYSTEM_CONFIG.relative_to("/"))
            yield root

    def launcher(self, recipe: Recipe, folders: Sequence[Path] = ()) -> Container:
        options = recipe.artifact.image_options if recipe.artifact else ()
        return Container(self.engine, self.image, recipe.backend, options, folders)

    def _extract(self, folder: Path, progress: Progress) -> None:
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export-") as scratch:
            self.engine.export(archive := Path(scratch, "image.tar"))
            try:
                names = {*_SHELLS, str(SYSTEM_CONFIG)[1:]}.intersection(tar_files.names(archive, _MAX_MEMBERS))
                tar_files.extract(archive, folder, max_members=_MAX_MEMBERS, rename=_if_wanted, links=False)
            except tar_files.ArchiveError as error:
                hint = "Pull it again."
                raise StageError("source", "build", f"{self.image.name} cannot be read: {error}", hint) from None
        if names & set(_SHELLS):
            (folder / _HAS_SHELL).touch()
        if not all((folder / name).exists() for name in names - set(_SHELLS)):
            hint = "Make it an ordinary file, so that it can be checked."
            raise StageError("usage", "build", f"in {self.image.name}, {SYSTEM_CONFIG} is a link", hint)

    def _folder_of_programs(self, root: Path) -> Path:
        if len(found := folders_of_programs(root)) != 1:
            places = " and ".join(f"/{each.relative_to(root.resolve())}" for each in found[:3])
            summary = f"has programs in {places}" if found else f"has {NO_PROGRAM}"
            hint = "Give an image with one copy of llama.cpp's programs. To run others in it, add --bin-dir."
            raise StageError("source", "build", f"{self.image.name} {summary}", hint)
        return found[0]


def _if_wanted(member: str) -> str | None:
    path = PurePosixPath(posixpath.normpath(f"/{member}".replace("//", "/")))
    is_wanted = path.name in (*PROGRAMS, APP) or is_llama_library(path.name) or str(path) == str(SYSTEM_CONFIG)
    return member.lstrip("/") if is_wanted else None
