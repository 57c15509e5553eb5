"""A launcher only rewrites a command. `system/process.py` still starts every child."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.system import environment


class Command(NamedTuple):
    argv: tuple[str, ...]
    env: Mapping[str, str]
    cwd: Path
    writes: tuple[Path, ...] = ()
    """Further folders that the program writes to."""
    terminal_log: Path | None = None
    """Set for a program that runs on a terminal, with the descriptors in `logged_fds` going to this file."""
    logged_fds: tuple[int, ...] = ()
    serves: bool = False
    """The harness connects to a port of the program."""
    in_cwd: bool = False
    """The command names files by paths that are relative to `cwd`."""


class Live(NamedTuple):
    """The process in which a program runs."""

    pid: int
    root: str = ""
    """The folder in which this host finds the process's own paths."""
    executable: str | None = ""
    """The program's file, if the process has another executable. None if the program is a script."""


@dataclass
class Launch:
    """One start of a program."""

    command: Command
    executable: str | None = ""
    keep: bool = False
    """Set this to leave the program running."""

    def find(self, child: int) -> Live | None:
        """Return the program's process, given the child that was started. None while there is none to examine."""
        return Live(child, executable=self.executable)

    def status(self, of_child: int) -> int:
        """Return the program's exit status, or minus the signal that ended it."""
        return of_child


class Launcher:
    """Starts a program as it is."""

    why_no_preload: str | None = None

    def environment(self, backend: str, settings: Mapping[str, str]) -> dict[str, str]:
        return environment.for_backend(backend, settings)

    @contextmanager
    def launch(self, command: Command) -> Iterator[Launch]:
        yield Launch(command)


LOCAL = Launcher()
