"""A launcher only rewrites a command. `system/process.py` still starts every child."""

import platform
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.errors import PrerequisiteError, UsageError
from harness.system import environment, process

_FOR_THE_PROGRAM = ("LD_PRELOAD", "LD_LIBRARY_PATH")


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


@dataclass
class Interpreter(Launcher):
    """Starts a script with the Python that has llama-cpp-python."""

    python: Path
    site: Path
    """The folder that holds the package. The script searches it first."""

    @contextmanager
    def launch(self, command: Command) -> Iterator[Launch]:
        argv = (str(self.python), "-E", "-B", *command.argv)
        env = {**command.env, "HARNESS_BINDING_SITE": str(self.site)}
        yield Launch(command._replace(argv=argv, env=env), executable=None)


class Qemu(Launcher):
    """Starts programs on a CPU that qemu-user emulates."""

    def __init__(self, cpu: str, machine: str) -> None:
        if not (program := self.find(machine)):
            raise PrerequisiteError(f"run.emulate needs qemu-{machine}", "Install qemu-user, which only Linux has.")
        self._argv = [program, "-cpu", _spelled(program, cpu)]
        self._libraries = {}
        if machine != platform.machine():
            self.why_no_preload = f"the tracer is built for {platform.machine()}, and the program for {machine}"
            if (folder := Path(f"/usr/{machine}-linux-gnu")).is_dir():  # where Debian's cross compilers put them
                self._libraries = {"QEMU_LD_PREFIX": str(folder)}

    @staticmethod
    def find(machine: str) -> str | None:
        return shutil.which(f"qemu-{machine}") or shutil.which(f"qemu-{machine}-static")

    @contextmanager
    def launch(self, command: Command) -> Iterator[Launch]:
        env = {name: value for name, value in command.env.items() if name not in _FOR_THE_PROGRAM}
        given = (f"{name}={command.env[name]}" for name in _FOR_THE_PROGRAM if name in command.env)
        argv = (*self._argv, *(word for each in given for word in ("-E", each)), *command.argv)
        yield Launch(command._replace(argv=argv, env=self._libraries | env), executable=command.argv[0])


def _spelled(program: str, cpu: str) -> str:
    """Return the model in qemu's own letter case. Features may follow it, as in Haswell,-fma."""
    model, comma, features = cpu.partition(",")
    listing = process.run([program, "-cpu", "help"], timeout=60).output.partition("Recognized CPUID flags")[0]
    known = {name.lower(): name for name in re.findall(r"^(?:x86 | +)(\S+)", listing, re.MULTILINE)}
    if model.lower() not in known:
        hint = f"`{Path(program).name} -cpu help` lists the models for these binaries."
        raise UsageError(f"run.emulate: qemu has no CPU model {model}", hint)
    return f"{known[model.lower()]}{comma}{features}"
