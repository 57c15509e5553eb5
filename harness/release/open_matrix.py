"""Read the matrix that the flags of `matrix` or `gate` name, and resolve its branches."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from harness.commands.pin import resolve
from harness.errors import UsageError
from harness.release.cells import MatrixFile, read_matrix, rules_for_other_pins
from harness.schema.recipe import UPSTREAM
from harness.system.progress import Progress


@dataclass(frozen=True)
class MatrixChoice:
    """The argument and flags that determine a matrix's cells."""

    file: str | None = None
    pin: str | None = None
    source: str | None = None
    at: str = ""

    @property
    def commits(self) -> dict[str, str]:
        """The commit of each branch that --at names."""
        if not re.fullmatch(r"([^=,]+=[0-9a-f]{40}(,|$))*", self.at):
            raise UsageError(f"--at {self.at}: not BRANCH=COMMIT", "Give the commit's full hash.")
        return dict(re.findall(r"([^=,]+)=(\w+)", self.at))

    def arguments(self, commits: Mapping[str, str]) -> list[str]:
        """Return the arguments with which another process gets the same cells."""
        flags = {"pin": self.pin, "source": self.source, "at": as_at_flag(commits)}
        return [*([self.file] if self.file else ()), *(f"--{name}={value}" for name, value in flags.items() if value)]


def as_at_flag(commits: Mapping[str, str]) -> str:
    return ",".join(f"{name}={commit}" for name, commit in commits.items())


def open_matrix(choice: MatrixChoice, progress: Progress) -> MatrixFile:
    file = read_matrix(choice.file, choice.pin or None, choice.source)
    for index in rules_for_other_pins(file):
        progress.notice(f"rules.{index} does not apply to {choice.pin}.")
    return file


def resolve_branches(file: MatrixFile, at: Mapping[str, str], progress: Progress) -> dict[str, str]:
    """Return one commit for each branch, which all its cells use."""
    if unknown := at.keys() - set(file.branches):
        hint = "Use --pin for another commit."
        raise UsageError(f"--at names {unknown.pop()}, which the matrix does not follow", hint)
    return {name: at.get(name) or resolve(name, file.source or UPSTREAM, progress).commit for name in file.branches}
