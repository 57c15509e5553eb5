"""The headers and libraries that a build read from outside its folder and its source.

Ninja alone would miss their upgrade, because a package manager leaves a file with a time before that of the objects.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from harness.builds.cmake import Project
from harness.system import files

_LIST = "outside.json"
_OWN_HEADERS = "/harness/builds/amx/"  # they get a new time with each install of the harness
_SHADER_COMPILER = re.compile(r"^Vulkan_GLSLC_EXECUTABLE:\w+=(.+)", re.MULTILINE)


def write_list(project: Project) -> None:
    """Store the size and time of each file. Links are left in the paths, so that a switch to another SDK shows."""
    build, log = project.folder / "build", project.folder / "inputs.log"
    log.unlink(missing_ok=True)
    for tool in (["deps"], ["targets", "rule"]):  # what compilers and linkers reported, and what CMake named
        project.run([project.toolchain.ninja, "-C", build, "-t", *tool], log)
    named = {line.strip() for line in os.fsdecode(log.read_bytes()).split("\n") if line.startswith(("    ", "/"))}
    log.unlink()
    named.update(_SHADER_COMPILER.findall(files.read_fact(build / "CMakeCache.txt")))
    own = (project.folder, (project.folder / "source").resolve())
    paths = sorted(build / name for name in named if _OWN_HEADERS not in name)
    outside = [str(path) for path in paths if not any(map(path.resolve().is_relative_to, own))]
    files.write_text(project.folder / _LIST, json.dumps({name: _size_and_time(name) for name in outside}))


def changed_since_build(folder: Path) -> list[str] | None:
    """Return the listed files that have changed, or `None` if the folder has no list."""
    with suppress(FileNotFoundError, ValueError):
        return [name for name, was in json.loads((folder / _LIST).read_bytes()).items() if _size_and_time(name) != was]
    return None


def _size_and_time(name: str) -> list[int] | None:
    with suppress(OSError):
        found = Path(name).stat()
        return [found.st_size, found.st_mtime_ns]
    return None
