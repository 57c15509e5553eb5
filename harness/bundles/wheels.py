"""The machine that a bundle is for, with its platform, its Python and its packages, and the wheels that it needs."""

import importlib.metadata
import platform
import re
import sys
import tomllib
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion

from harness.errors import PrerequisiteError, UsageError
from harness.system import environment, installation, logfile, process

OLDEST_MACOS = 14
_OLDEST_PYTHON = 11
_GLIBC = 28  # that of RHEL 8 and Debian 10
_SYSTEMS = {"linux": "Linux", "macos": "Darwin"}
_ARM = {"linux": "aarch64", "macos": "arm64"}
_HAVE = "Give --have a file with what `python3 -m pip list` prints on the target."
_INSTALLED = re.compile(r"^[ \t]*([A-Za-z0-9][\w.-]*)(?:==|[ \t]+)(\d[\w.!+]*)", re.MULTILINE)


@dataclass(frozen=True)
class Target:
    system: str
    machine: str
    python: str

    @property
    def platform(self) -> str:
        return f"{self.system}-{self.machine}"

    @property
    def tags(self) -> list[str]:
        """The platform tags of the wheels that it can use. pip adds older ones for macOS, and not for Linux."""
        if self.system == "macos":
            return [f"macosx_{OLDEST_MACOS}_0_{self.machine}"]
        return [
            *(f"manylinux_2_{minor}_{self.machine}" for minor in range(_GLIBC, 4, -1)),
            f"manylinux2014_{self.machine}",
        ]

    @property
    def markers(self) -> dict[str, str]:
        system = _SYSTEMS[self.system]
        python = {"python_version": self.python, "python_full_version": f"{self.python}.0"}
        return {"platform_system": system, "sys_platform": system.lower(), "platform_machine": self.machine, **python}


def target_for(name: str | None, python: str | None) -> Target:
    """Without a name or a version, those of this host apply."""
    name = name or f"{platform.system()}-{platform.machine()}"
    found = re.fullmatch(r"(linux|macos|darwin)[-_/](x86[-_]64|amd64|aarch64|arm64)", name.strip().lower())
    if not found:
        raise UsageError(f"--platform {name}: unknown", "Give linux-x86_64, linux-aarch64 or macos-arm64.")
    version = re.fullmatch(r"3\.(\d+)(\.\d+)?", (python or "{}.{}".format(*sys.version_info)).strip())
    if not version or int(version[1]) < _OLDEST_PYTHON:
        raise UsageError(f"--python-version {python}: not Python 3.{_OLDEST_PYTHON} or later", "Give one such as 3.12.")
    system = "linux" if found[1] == "linux" else "macos"
    return Target(system, _ARM[system] if found[2] in _ARM.values() else "x86_64", f"3.{version[1]}")


def read_installed(path: Path) -> dict[str, str]:
    """Return the versions in the output of `pip list` or `pip freeze`."""
    try:
        text = next(iter(logfile.from_file(path).pieces), "")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}", _HAVE) from None
    if found := {str(canonicalize_name(name)): version for name, version in _INSTALLED.findall(text)}:
        return found
    raise UsageError(f"{path} lists no package with a version", _HAVE)


def wheels_for(target: Target, installed: Mapping[str, str], folder: Path) -> list[Path]:
    """Return the wheels, in `folder`. A package that is `installed` in a version that fits is left out."""
    project = tomllib.loads((installation.PROJECT / "pyproject.toml").read_text())
    wanted = list(_applying(project["project"]["dependencies"], target, set()))
    chosen: dict[str, Path] = {}
    seen = set(map(str, wanted))
    # pip evaluates markers for this host, whatever the platform, so a later round may have to add a package.
    while wanted := [each for each in wanted if not _is_installed(each, installed)]:
        if missing := [each for each in wanted if not _wheel_for(each, folder)]:
            _download(missing, target, folder)
        following: list[Requirement] = []
        for requirement in wanted:
            if (wheel := _wheel_for(requirement, folder)) is None:
                raise PrerequisiteError(f"pip gave no wheel for {requirement}", "Check pip's index settings.")
            chosen[canonicalize_name(requirement.name)] = wheel
            following += _applying(_requirements_of(wheel), target, requirement.extras)
        wanted = [each for each in following if str(each) not in seen]
        seen.update(map(str, wanted))
    return sorted(chosen.values())


def _applying(lines: Iterable[str], target: Target, extras: set[str]) -> Iterator[Requirement]:
    for requirement in map(Requirement, lines):
        marker, requirement.marker = requirement.marker, None
        if not marker or any(marker.evaluate({**target.markers, "extra": extra}) for extra in ("", *extras)):
            yield requirement


def _is_installed(requirement: Requirement, installed: Mapping[str, str]) -> bool:
    """The list does not tell whether a package has its extras."""
    version = installed.get(canonicalize_name(requirement.name))
    try:
        return bool(version and not requirement.extras and requirement.specifier.contains(version, prereleases=True))
    except InvalidVersion:
        return False


def _wheel_for(requirement: Requirement, folder: Path) -> Path | None:
    for path in sorted(folder.glob("*.whl")):
        name, version, _, _ = parse_wheel_filename(path.name)
        if name == canonicalize_name(requirement.name) and requirement.specifier.contains(version, prereleases=True):
            return path
    return None


def _requirements_of(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        (folder,) = (each for each in zipfile.Path(archive).iterdir() if each.name.endswith(".dist-info"))
        return importlib.metadata.PathDistribution(folder).requires or []


def _download(requirements: Sequence[Requirement], target: Target, folder: Path) -> None:
    """Fetch through pip, so that the user's index settings apply."""
    folder.mkdir(exist_ok=True)
    pinned = (line for line in (installation.PROJECT / "constraints.txt").read_text().splitlines() if "==" in line)
    (constraints := folder / "constraints.txt").write_text("\n".join(map(str, _applying(pinned, target, set()))))
    argv = [
        *(sys.executable, "-m", "pip", "download", "--no-input", "--disable-pip-version-check", "--only-binary=:all:"),
        *(f"--platform={tag}" for tag in target.tags),
        *("--python-version", target.python, "--dest", str(folder)),
        *("--constraint", str(constraints), *map(str, requirements)),
    ]
    done = process.run(argv, env=environment.for_child({}), timeout=3600)
    if not done.ok:
        said = next(iter(re.findall(r"^ERROR: ((?:No matching|Cannot install).*)", done.output, re.M)), done.last_line)
        summary = f"pip found no wheels for {target.platform} with Python {target.python}: {said}"
        raise PrerequisiteError(summary, "Check the network and pip's index settings, or choose another Python.")
