"""The `gate` command, and how it reads a matrix from its flags. `matrix` and `report` read theirs in the same way."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path

from harness.commands.pin import resolve
from harness.errors import UsageError
from harness.features.artifacts.choose import hash_on_this_host
from harness.records.fingerprint import hash_file
from harness.records.store import Gathered, gather
from harness.release import decide as rules
from harness.release import screens as release
from harness.release.cells import MatrixFile, cells_of, is_named, read_matrix, rules_for_other_pins
from harness.reports.text import markdown_section
from harness.schema.matrix import Gate, Matrix
from harness.schema.recipe import UPSTREAM
from harness.system.progress import Progress
from harness.verdicts.audit import audit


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


@dataclass(frozen=True)
class GateOptions:
    logs: Sequence[Path]
    max_age_days: float | None = None
    trust: Sequence[Path] = ()
    summary: Path | None = None
    """A file to which the grid is appended as Markdown."""


def decider_for(choice: MatrixChoice, options: GateOptions, progress: Progress) -> Callable[[Gathered], Gate]:
    file = open_matrix(choice, progress)
    policy = policy_for(file.matrix, options.max_age_days, options.trust)
    cells = cells_of(file, resolve_branches(file, choice.commits, progress))
    for index, waiver in enumerate(file.matrix.waivers):
        if not any(is_named(cell, waiver.cell) for cell in cells):
            progress.notice(f"waivers.{index} matches no cell: {waiver.cell}. `matrix --list` has the ids.")
    return partial(rules.gate, cells, policy=policy)


def gate(choice: MatrixChoice, options: GateOptions, progress: Progress) -> Gate:
    result = decider_for(choice, options, progress)(gather(options.logs))
    if options.summary:
        screen = release.of_gate(result)
        with options.summary.open("a", encoding="utf-8") as stream:
            stream.write(markdown_section(f"Gate: {screen.word}, {screen.headline}", screen.table) + "\n")
    return result


def policy_for(matrix: Matrix, max_age_days: float | None = None, trust: Sequence[Path] = ()) -> rules.Policy:
    keys = []
    if trust:
        from harness.records.attest import load_trusted  # imports cryptography

        keys = [load_trusted(path) for path in trust]
    return rules.Policy(
        now=datetime.now(UTC),
        max_age=timedelta(days=matrix.max_age_days if max_age_days is None else max_age_days),
        waivers=matrix.waivers,
        audit=partial(audit, trusted=keys),
        hash_of=cache(hash_file),
        hash_of_artifact=hash_on_this_host,
        checks_signatures=bool(keys),
    )
