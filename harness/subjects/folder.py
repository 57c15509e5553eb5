"""Binaries that were built elsewhere, in a folder or an install prefix."""

import os
import tarfile
from collections.abc import Iterable
from pathlib import Path

from harness.backends import BackendName
from harness.builds.binaries import Binaries, hash_binaries, is_binary
from harness.errors import UsageError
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
from harness.system.progress import Progress
from harness.toolkits.cuda import architectures

_LIBRARY_FOLDERS = ("lib", "lib64", "libexec", "lib/llama*", "lib/ggml*", "lib/*-linux-*", "lib/*-linux-*/llama*")


def check_bin_dir(folder: Path) -> Path:
    """Return the folder that holds llama-cli: the one given, or its bin/. A pack's file is returned as it is."""
    if folder.is_file() and tarfile.is_tarfile(folder):
        return folder.absolute()
    for candidate in (folder, folder / "bin"):
        if (candidate / CLI).is_file():
            if not os.access(candidate / CLI, os.X_OK):
                raise UsageError(f"{candidate / CLI} is not executable", "Mend that with chmod +x.")
            return candidate.absolute()
    raise UsageError(
        f"{folder} has no {CLI}", f"Give --bin-dir the folder that holds {CLI}, or a pack from `build --export`."
    )


def adopt(folder: Path, backend: BackendName, progress: Progress) -> Binaries:
    """Take binaries built elsewhere. Their libraries lie beside them, or in the prefix that they were installed to."""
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
        architectures=architectures(paths.values(), None) if backend == "cuda" else None,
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
