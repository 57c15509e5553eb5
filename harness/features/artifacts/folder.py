"""Binaries that were built elsewhere, in a folder or an install prefix."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.backends import BackendName
from harness.builds.binaries import Binaries, digest_of, hash_binaries, is_binary
from harness.features.artifacts.base import Installation, Request
from harness.parsers.device_names import is_llama_library
from harness.schema.build import (
    APP,
    BACKEND_OPS,
    BENCH,
    CLI,
    COMPLETION,
    IMATRIX,
    PERPLEXITY,
    QUANTIZE,
    RESULTS,
    SERVER,
    SUBCOMMANDS,
    TOKENIZE,
    Artifact,
    Build,
    HostNeeds,
)
from harness.schema.record import SubjectKind
from harness.system import files
from harness.system.progress import SILENT, Progress
from harness.toolkits import toolkit_for

ANSWERING = (CLI, SERVER)
PROGRAMS = (*ANSWERING, RESULTS, BACKEND_OPS, QUANTIZE, TOKENIZE, BENCH, PERPLEXITY, COMPLETION, IMATRIX)
STARTING = (*ANSWERING, APP)
NO_PROGRAM = f"no {CLI}, {SERVER} or {APP}"
ELSEWHERE = "The binaries were built elsewhere: the pin and the build settings do not apply."
_LIBRARY_FOLDERS = ("lib", "lib64", "libexec", "lib/llama*", "lib/ggml*", "lib/*-linux-*", "lib/*-linux-*/llama*")
_KNOWN_TO_THE_LOADER = ("/usr/lib", "/usr/lib64", "/lib", "/lib64")


@dataclass(frozen=True)
class Folder:
    programs: Mapping[str, Path]
    libraries: Mapping[str, Path]
    hashes: dict[str, str]
    name: str
    kind: SubjectKind = "folder"

    @classmethod
    def of(cls, programs: Mapping[str, Path], name: str, within: Path | None = None) -> "Folder":
        """Hash the programs and their libraries, which are beside them or in the prefix that they were installed to."""
        found = _installed_libraries(next(iter(programs.values())))
        libraries = {name: path for name, path in found.items() if path.is_relative_to(within or path)}
        return cls(programs, libraries, hash_binaries({**programs, **libraries}, SILENT), name)

    @cached_property
    def artifact(self) -> Artifact:
        """Other libraries that are shipped beside the programs, such as libcudart, belong to it too."""
        beside = next(iter(self.programs.values())).parent.glob("lib*")
        bundled = {path.name: path for path in beside if path.name not in self.hashes and _is_library(path)}
        return Artifact(kind="folder", name=self.name, sha256=digest_of(self.hashes | hash_binaries(bundled, SILENT)))

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        progress.notice(ELSEWHERE)
        yield Installation(self.binaries(request.recipe.backend, progress))

    def binaries(self, backend: BackendName, progress: Progress, beside: Iterable[Path] = ()) -> Binaries:
        """`beside` are further programs that are shipped with these, and whose needs count too."""
        from harness.builds.host_needs import needs_of  # imports pyelftools

        first, paths = next(iter(self.programs.values())), [*self.programs.values(), *self.libraries.values(), *beside]
        build = describe(backend, self.hashes, first.parent, paths, needs_of(paths))
        if folders := _unsearched(first, self.libraries.values()):
            where = ":".join(map(str, folders))
            progress.notice(f"Until they are installed, the programs need LD_LIBRARY_PATH={where}. They get it here.")
        return Binaries(None, build, paths={**self.programs, **self.libraries}, library_path=folders)


def _is_library(path: Path) -> bool:
    return path.is_file() and not {".so", ".dylib"}.isdisjoint(path.suffixes)


def programs_in(folder: Path) -> dict[str, Path]:
    """Return nothing unless one of the programs can answer a prompt."""
    found = {name: folder / name for name in PROGRAMS if (folder / name).is_file()}
    if SUBCOMMANDS.keys() - found.keys() and is_app(folder / APP):
        found[APP] = folder / APP
    return found if found.keys() & STARTING else {}


def folders_of_programs(root: Path) -> list[Path]:
    found = {path.resolve().parent for name in STARTING for path in root.rglob(name) if path.is_file()}
    # The single program is often installed a second time, on the PATH.
    full = [each for each in found if programs_in(each).keys() & ANSWERING]
    return sorted(full or filter(programs_in, found))


def is_app(path: Path) -> bool:
    """Whether a file is llama.cpp's single program, by its list of commands. Other projects have a `llama` too."""
    return files.holds(path, b"Command-line interactive interface", b"HTTP API server")


def describe(
    backend: BackendName, hashes: dict[str, str], folder: Path, paths: Iterable[Path], needs: HostNeeds | None
) -> Build:
    return Build(
        backend=backend,
        options={},
        compilers={},
        files=hashes,
        reused=True,
        bin_dir=str(folder),
        architectures=toolkit_for(backend).gpu_code(paths),
        needs=needs,
    )


def _unsearched(program: Path, libraries: Iterable[Path]) -> tuple[Path, ...]:
    """`cmake --install` gives the programs no run path, since the loader knows the usual prefixes."""
    from harness.builds.host_needs import read_elf

    elf = read_elf(program)
    known = {each.resolve() for each in (program.resolve().parent, *(elf.search if elf else ()))}
    needed = (path.parent for path in libraries if elf and path.name in elf.needed)
    unknown = {each for each in needed if each.resolve() not in known}
    return tuple(each for each in unknown if not any(map(each.is_relative_to, _KNOWN_TO_THE_LOADER)))


def _installed_libraries(file: Path) -> dict[str, Path]:
    """`file` may be a link into another prefix."""
    real = file.resolve().parent
    beside = libraries_in([real])
    if any(name.startswith("libllama.") for name in beside):
        return beside
    found = libraries_in(_library_folders([real.parent, file.parent.parent])) | beside
    # Homebrew links libggml into its prefix from a package of its own, and leaves ggml's backends there.
    return libraries_in(_library_folders({path.resolve().parent.parent for path in found.values()})) | found


def _library_folders(prefixes: Iterable[Path]) -> list[Path]:
    return [folder for prefix in prefixes for name in _LIBRARY_FOLDERS for folder in prefix.glob(name)]


def libraries_in(folders: Iterable[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in folders:
        for path in sorted([*folder.glob("lib*"), *folder.glob("ggml/*/lib*")]):
            if is_llama_library(path.name) and is_binary(path):
                found.setdefault(path.name, path)
    return found
