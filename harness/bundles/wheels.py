"""Download the wheels that a target needs for the harness."""

import importlib.metadata
import re
import sys
import tomllib
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion

from harness.bundles.target import Target
from harness.errors import PrerequisiteError
from harness.system import environment, installation, process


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
