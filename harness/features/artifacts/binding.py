"""llama-cpp-python, as a wheel or as a Python has it installed. It is verified through the binding itself."""

import importlib.metadata
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.builds.binaries import Binaries, digest_of, hash_binaries
from harness.builds.host_needs import needs_of, read_elf
from harness.errors import PrerequisiteError, StageError, UsageError
from harness.features.artifacts.base import Installation, Request
from harness.features.artifacts.folder import describe, libraries_in
from harness.features.artifacts.unpacked import ArchiveFile, unpacked
from harness.launchers.base import Interpreter
from harness.programs import scripts
from harness.schema.build import BINDING, TOKENIZE, Artifact, Declared
from harness.schema.record import SubjectKind
from harness.system import cache, environment, process
from harness.system.progress import SILENT, Progress

_PACKAGE = "llama_cpp"
_SCRIPT = Path(scripts.__file__).with_name("binding.py")
_FIND = (
    "import importlib.util, json, sys; sys.path.pop(0);"
    f"print(json.dumps([getattr(importlib.util.find_spec('{_PACKAGE}'), 'origin', None), sys.prefix]))"
)


@dataclass(frozen=True)
class Wheel:
    file: ArchiveFile
    python: Path
    kind: SubjectKind = "wheel"

    @classmethod
    def of(cls, path: Path, python: str | None) -> "Wheel":
        if not path.is_file():
            raise UsageError(f"{path} is not a file", f"Give --wheel a .whl file of {BINDING}.")
        if not (file := ArchiveFile.of(path)).has(lambda name: name == f"{_PACKAGE}/__init__.py"):
            raise UsageError(f"{path.name} is not a wheel of {BINDING}", "An archive of programs goes in --bin-dir.")
        return cls(file, _interpreter(python or sys.executable))

    @property
    def artifact(self) -> Artifact:
        return Artifact(kind="wheel", name=self.file.path.name, sha256=self.file.sha256)

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        if request.starts_programs:
            self._check_with_pip(request.logs / "pip.log")
        with (
            unpacked(self.artifact, self.file.extract, progress) as site,
            self._environment(site, request, progress) as python,
        ):
            # auditwheel moves libraries to a folder beside the package.
            libraries = libraries_in([site / _PACKAGE / "lib", site / _PACKAGE, *site.glob("*.libs")])
            yield _installed(self.artifact, Interpreter(python, site), libraries, request)

    def _check_with_pip(self, log: Path) -> None:
        """Fail a wheel that pip would not install. Without the user's settings, pip can object only to the wheel."""
        env = {name: value for name, value in environment.for_child({}).items() if not name.startswith("PIP_")}
        with tempfile.TemporaryDirectory(prefix="llama-harness-") as target:
            options = ["--no-compile", "--no-deps", "--no-index", "--target", target, str(self.file.path)]
            argv = [*_pip_install(self.python), *options]
            done = process.run(argv, env=env | {"PIP_CONFIG_FILE": os.devnull}, timeout=600, log=log)
        if not done.ok:
            reason = next(iter(re.findall(r"^ERROR: (.+)", done.output, re.MULTILINE)), done.last_line)
            hint = "Give a wheel for this system and this Python, or name another Python with --python."
            raise StageError("runtime-environment", "build", f"pip refuses the wheel: {reason:.300}", hint)

    @contextmanager
    def _environment(self, site: Path, request: Request, progress: Progress) -> Iterator[Path]:
        """Yield the Python of a virtual environment that has the wheel's dependencies, and not the wheel."""
        listed = (each for found in importlib.metadata.distributions(path=[str(site)]) for each in found.requires or ())
        wanted = sorted(each for each in listed if "extra" not in each.partition(";")[2])
        key = digest_of({"python": str(self.python.resolve()), "wanted": json.dumps(wanted)})
        folder = cache.entry("packs", f"pack-{key[:12]}")
        with cache.using(folder):
            with cache.making(folder, progress):
                if not (folder / "complete").exists():
                    with progress.step(f"Installing what {self.file.path.name} needs"):
                        _make_environment(self.python, folder, wanted, request.logs / "pip.log")
            yield folder / "bin/python"


@dataclass(frozen=True)
class InstalledBinding:
    launcher: Interpreter
    libraries: Mapping[str, Path]
    artifact: Artifact
    kind: SubjectKind = "python"

    @classmethod
    def of(cls, name: str) -> "InstalledBinding":
        python = _interpreter(name)
        done = process.run([python, "-E", "-c", _FIND], env=environment.for_child({}), timeout=120)
        if not (done.ok and done.last_line.startswith('["')):
            raise UsageError(f"{python} has no {BINDING}", "Give --python the interpreter that it is installed for.")
        origin, prefix = json.loads(done.last_line)
        package = Path(origin).parent
        # conda-forge's package takes its libraries from the environment's prefix.
        libraries = libraries_in([package / "lib", package, *package.parent.glob(f"{_PACKAGE}*.libs")])
        folders = {each.resolve().parent for each in libraries.values()} or {Path(prefix, "lib")}
        libraries = libraries_in(folders) | libraries
        sources = {str(path.relative_to(package)): path for path in package.rglob("*.py")}
        digest = digest_of(hash_binaries(sources | libraries, SILENT))
        return cls(Interpreter(python, package.parent), libraries, Artifact(kind="python", name=BINDING, sha256=digest))

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        yield _installed(self.artifact, self.launcher, self.libraries, request)


def _interpreter(name: str) -> Path:
    """A virtual environment's folder stands for its Python. Links are not followed, since they lead out of it."""
    if not (found := shutil.which(f"{name}/bin/python") or shutil.which(name)):
        raise UsageError(f"{name} is not a Python", "Give --python an interpreter, or a virtual environment.")
    return Path(found).absolute()


def _pip_install(python: Path) -> list[str]:
    quiet = ("--disable-pip-version-check", "--no-input")
    return [sys.executable, "-m", "pip", "--python", str(python), "install", *quiet]


def _make_environment(python: Path, folder: Path, packages: list[str], log: Path) -> None:
    commands = [[str(python), "-m", "venv", "--clear", "--without-pip", str(folder)]]
    for argv in [*commands, [*_pip_install(folder / "bin/python"), "--", *packages]] if packages else commands:
        if not (done := process.run(argv, env=environment.for_child({}), timeout=1800, log=log)).ok:
            hint = "Check pip's index settings, or install the wheel yourself and give --python alone."
            raise PrerequisiteError(f"the wheel's dependencies cannot be installed: {done.last_line}", hint)
    (folder / "complete").touch()


def _installed(
    artifact: Artifact, launcher: Interpreter, libraries: Mapping[str, Path], request: Request
) -> Installation:
    if not libraries:
        hint = f"Give a wheel or an installation of {BINDING} for this system."
        raise UsageError(f"{artifact.name} has none of llama.cpp's libraries", hint)
    paths, hashes = list(libraries.values()), hash_binaries(dict(libraries), SILENT)
    build = describe(request.recipe.backend, hashes, paths[0].parent, paths, needs_of(paths))
    elf = read_elf(paths[0])
    declared = artifact.model_copy(update={"declared": Declared(compiler=elf.comment or None if elf else None)})
    return Installation(Binaries(None, build, launcher, dict.fromkeys((BINDING, TOKENIZE), _SCRIPT)), artifact=declared)
