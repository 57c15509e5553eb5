"""Find the one compiler defect that the harness corrects: a lost AMX tile configuration, as with GCC 12.2."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from harness.builds.cmake import Project
from harness.errors import StageError

AMX_CORRECTION = (
    "The compiler's _tile_loadconfig loses most of the AMX tile configuration, which crashes on Intel CPUs with AMX. "
    "The harness replaced that one function."
)
_PROBE = Path(__file__).parent / "amx"
_TOOLCHAIN = "CMAKE_TOOLCHAIN_FILE"
_STORED = (b"LAST", b"8SET")  # some CPUs are given two stores of four bytes


def corrected(project: Project, options: Mapping[str, str]) -> tuple[Project, tuple[str, ...]]:
    """Return a project whose compiler is sound, and what was done to make it so."""
    if not any(project.folder.glob("source/ggml/src/**/*amx")) or _keeps_the_configuration(project, options):
        return project, ()
    # A variable reaches the compiler whatever flags the recipe sets, and also in the build of a wheel.
    folders = filter(None, [str(_PROBE / "include"), project.toolchain.env.get("CPLUS_INCLUDE_PATH")])
    project = project.with_variables(CPLUS_INCLUDE_PATH=":".join(folders))
    if not _keeps_the_configuration(project, options):
        summary = "the compiler loses the AMX tile configuration, and the harness could not correct that"
        raise StageError("build-environment", "build", summary, "Name another compiler in CC and CXX.")
    return project, (AMX_CORRECTION,)


def _keeps_the_configuration(project: Project, options: Mapping[str, str]) -> bool:
    folder, log = project.folder / "amx", project.logs / "compiler.log"
    if name := options.get(_TOOLCHAIN) or project.toolchain.env.get(_TOOLCHAIN):
        # CMake looks for a relative one in the source.
        options = {**options, _TOOLCHAIN: str(project.folder / "source" / name)}
    try:
        project.run(project.toolchain.configure_command(_PROBE, folder, options), log)
        project.run([project.toolchain.cmake, "--build", folder], log)
        compiled = b"".join(path.read_bytes() for path in folder.glob("CMakeFiles/tiles.dir/tiles.cpp.o*"))
        return all(half in compiled for half in _STORED)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
