"""Build a wheel of llama-cpp-python from the pin's sdist, around the pinned tree, through scikit-build-core."""

import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from harness.builds.cmake import Configured, Project
from harness.builds.git import UnavailableError
from harness.builds.source import MAX_SDIST_MEMBERS, download_sdist
from harness.errors import StageError
from harness.schema.recipe import Sdist
from harness.system import tar_files
from harness.system.progress import Progress

_VENDORED = "vendor/llama.cpp"


def build_wheel(project: Project, options: Mapping[str, str], progress: Progress) -> Configured:
    """Leave the wheel in build/bin, beside the libraries that it holds."""
    folder, log = project.folder, project.logs / "build.log"
    place = next(each for each in project.recipe.source.from_ if isinstance(each, Sdist))
    with progress.step(f"Fetching {place.sdist}"):
        _unpack_binding(place, folder / "binding", project.logs / "source.log")
    (folder / "binding" / _VENDORED).parent.mkdir(exist_ok=True)
    (folder / "binding" / _VENDORED).symlink_to("../../source")
    settings = {f"cmake.define.{name}": value for name, value in project.with_tools(options).items()}
    argv = [
        *(sys.executable, "-m", "pip", "wheel", "--verbose", "--no-deps", "--no-build-isolation", "--no-index"),
        *(f"--config-settings={name}={value}" for name, value in {**settings, "build-dir": folder / "build"}.items()),
        *("--disable-pip-version-check", "--wheel-dir", str(folder / "build/bin"), str(folder / "binding")),
    ]
    env = {
        "CMAKE_EXECUTABLE": str(project.toolchain.cmake),
        "CMAKE_GENERATOR": "Ninja",
        "CMAKE_BUILD_PARALLEL_LEVEL": str(project.jobs),
    }
    project.ask_for_reply()
    with progress.step(f"Building a wheel of {place.sdist} for {project.recipe.backend}") as advance:
        project.run(argv, log, advance, **env)
    return project.read_reply(options, log, folder / "binding")


def _unpack_binding(place: Sdist, target: Path, log: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            archive = download_sdist(place, Path(scratch), log)
            tar_files.extract(archive, target, max_members=MAX_SDIST_MEMBERS, rename=_of_the_binding)
    except (UnavailableError, tar_files.ArchiveError) as error:
        hint = "Check pip's index settings, and the sdist in the pin."
        raise StageError("source", "source", f"could not fetch {place.sdist}: {error}", hint) from None


def _of_the_binding(member: str) -> str | None:
    """The sdist's own copy of llama.cpp is left out: the pinned tree is the one that git has proved."""
    name = member.partition("/")[2]
    return None if not name or f"{name}/".startswith((".git/", f"{_VENDORED}/")) else name
