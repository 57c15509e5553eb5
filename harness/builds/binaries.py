"""The executables and libraries of a build, and their hashes."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.errors import PrerequisiteError
from harness.launchers.base import LOCAL, Launcher
from harness.schema.build import APP, BENCH, BINDING, CLI, SERVER, SUBCOMMANDS, Build, Source
from harness.system import files
from harness.system.progress import Progress

_PROGRAM = r"(llama|test|ggml|rpc)-[\w-]+|llama"
_PART_OF_A_BUILD = re.compile(rf"{_PROGRAM}|lib.+\.(so|dylib)(\.\d+)*|.+\.(metallib|metal|whl)")
_INSTEAD = {BENCH: "Use binaries that have it, or measure llama-server with --server."}


@dataclass(frozen=True)
class Binaries:
    source: Source | None
    build: Build
    launcher: Launcher = LOCAL
    paths: Mapping[str, Path] | None = None
    """Where each program and library is, if not in `build.bin_dir` under its own name."""
    library_path: tuple[Path, ...] = ()
    """Folders with their libraries, which the loader would not search."""
    unusable: tuple[str, ...] = ()
    """The programs that cannot be driven where they are."""

    @property
    def main(self) -> str:
        """The program that answers the prompt. One with a file of its own comes before a part of `llama`."""
        return min(filter(self.has, (BINDING, CLI, SERVER)), key=lambda name: name not in self._files, default=CLI)

    @property
    def wheel(self) -> Path:
        """What a build with `build.wheel` made."""
        return next(Path(self.build.bin_dir, name) for name in self.build.files if name.endswith(".whl"))

    @property
    def _files(self) -> Mapping[str, object]:
        return self.paths or self.build.files

    def has(self, name: str) -> bool:
        return name not in self.unusable and (name in self._files or (APP in self._files and name in SUBCOMMANDS))

    def path(self, name: str) -> Path:
        return (self.paths or {}).get(name) or Path(self.build.bin_dir) / name

    def command(self, name: str) -> tuple[str, ...]:
        """Return the words that start a program."""
        if self.has(BINDING) and not self.has(name):
            hint = "Start `python -m llama_cpp.server` yourself and use check-server, or give binaries with --bin-dir."
            raise PrerequisiteError(f"this needs {name}, which {BINDING} does not have", hint)
        if not self.has(name):
            hint = _INSTEAD.get(name, "Use a llama.cpp that has it.")
            raise PrerequisiteError(f"{self.build.bin_dir} has no {name}", hint)
        return (str(self.path(name)),) if name in self._files else (str(self.path(APP)), SUBCOMMANDS[name])


def is_program(name: str) -> bool:
    return bool(re.fullmatch(_PROGRAM, name))


def digest_of(hashes: Mapping[str, str]) -> str:
    """Return one hash for several files: that of what sha256sum prints for them. One file keeps its own."""
    lines = "".join(f"{digest}  {name}\n" for name, digest in sorted(hashes.items()))
    return hashlib.sha256(os.fsencode(lines)).hexdigest() if len(hashes) != 1 else lines[:64]


def hash_folder(folder: Path, progress: Progress) -> dict[str, str]:
    """Hash a build's bin/. A link is hashed under its own name, so a changed or missing link is detected."""
    return hash_binaries({path.name: path for path in sorted(folder.glob("*")) if is_binary(path)}, progress)


def is_binary(path: Path) -> bool:
    return bool(_PART_OF_A_BUILD.fullmatch(path.name)) and path.is_file()


def starts_with(path: Path, *magic: bytes) -> bool:
    """Whether a path is a file that starts with one of these, which have at most four bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4).startswith(magic)


def hash_binaries(paths: dict[str, Path], progress: Progress) -> dict[str, str]:
    real = sorted({path.resolve() for path in paths.values()})
    hashes = {}
    with progress.step("Hashing the binaries") as advance:
        for path, digest in zip(real, files.sha256_of_each(real), strict=True):
            hashes[path] = digest
            advance(len(hashes), len(real))
    return {name: hashes[path.resolve()] for name, path in paths.items()}
