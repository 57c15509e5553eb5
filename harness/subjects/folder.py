"""Binaries that were built elsewhere, in a folder or an install prefix."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.backends import BackendName
from harness.builds.binaries import Binaries, hash_binaries, is_binary
from harness.parsers.library_names import is_llama_library
from harness.schema.build import (
    BACKEND_OPS,
    BENCH,
    CLI,
    PERPLEXITY,
    QUANTIZE,
    RESULTS,
    SERVER,
    TOKENIZE,
    Build,
)
from harness.schema.record import SubjectKind
from harness.subjects.base import Installation, Request
from harness.system.progress import Progress
from harness.toolkits.table import toolkit_for

_LIBRARY_FOLDERS = ("lib", "lib64", "libexec", "lib/llama*", "lib/ggml*", "lib/*-linux-*", "lib/*-linux-*/llama*")


@dataclass(frozen=True)
class Folder:
    path: Path
    kind: SubjectKind = "folder"

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        binaries = _adopt(self.path, request.recipe.backend, progress)
        progress.notice("The binaries were built elsewhere: the pin and the build settings do not apply.")
        yield Installation(binaries)


def _adopt(folder: Path, backend: BackendName, progress: Progress) -> Binaries:
    """Hash the programs and their libraries, which are beside them or in the prefix that they were installed to."""
    libraries = _installed_libraries(folder)
    programs = (CLI, RESULTS, BACKEND_OPS, SERVER, QUANTIZE, TOKENIZE, BENCH, PERPLEXITY)
    paths = {name: folder / name for name in programs if (folder / name).is_file()} | libraries
    build = Build(
        backend=backend,
        options={},
        compilers={},
        files=hash_binaries(paths, progress),
        reused=True,
        bin_dir=str(folder),
        architectures=toolkit_for(backend).gpu_code(paths.values()),
    )
    return Binaries(None, build)


def _installed_libraries(folder: Path) -> dict[str, Path]:
    real = (folder / CLI).resolve().parent
    beside = _libraries([real])
    if any(name.startswith("libllama.") for name in beside):
        return beside
    found = _libraries(_library_folders([real.parent, folder.parent])) | beside
    # Homebrew links libggml into its prefix from a package of its own, and leaves ggml's backends there.
    return _libraries(_library_folders({path.resolve().parent.parent for path in found.values()})) | found


def _library_folders(prefixes: Iterable[Path]) -> list[Path]:
    return [folder for prefix in prefixes for name in _LIBRARY_FOLDERS for folder in prefix.glob(name)]


def _libraries(folders: Iterable[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in folders:
        for path in sorted([*folder.glob("lib*"), *folder.glob("ggml/*/lib*")]):
            if is_llama_library(path.name) and is_binary(path):
                found.setdefault(path.name, path)
    return found
