"""The executables and libraries of a build, and their hashes."""

import re
from dataclasses import dataclass
from pathlib import Path

from harness.errors import PrerequisiteError
from harness.schema.build import (
    Build,
    Source,
)
from harness.system import files
from harness.system.progress import Progress

_PART_OF_A_BUILD = re.compile(r"(llama|test)-[\w-]+|lib.+\.(so|dylib)(\.\d+)*|.+\.(metallib|metal)")


@dataclass(frozen=True)
class Binaries:
    source: Source | None
    build: Build

    def program(self, name: str) -> Path:
        if name not in self.build.files:
            raise PrerequisiteError(f"{self.build.bin_dir} has no {name}", "Use a llama.cpp that has it.")
        return Path(self.build.bin_dir) / name


def hash_folder(folder: Path, progress: Progress) -> dict[str, str]:
    """Hash a build's bin/. A link is hashed under its own name, so a changed or missing link is detected."""
    return hash_binaries({path.name: path for path in sorted(folder.glob("*")) if is_binary(path)}, progress)


def is_binary(path: Path) -> bool:
    return bool(_PART_OF_A_BUILD.fullmatch(path.name)) and path.is_file()


def hash_binaries(paths: dict[str, Path], progress: Progress) -> dict[str, str]:
    real = sorted({path.resolve() for path in paths.values()})
    hashes = {}
    with progress.step("Hashing the binaries") as advance:
        for done, path in enumerate(real):
            advance(done, len(real))
            hashes[path] = files.sha256(path)
    return {name: hashes[path.resolve()] for name, path in paths.items()}
