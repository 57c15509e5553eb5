"""The machine that a bundle is for: its platform, its Python, and the packages that it has."""

import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from harness.errors import UsageError
from harness.system import logfile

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
