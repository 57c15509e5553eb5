"""Start programs on a CPU that qemu-user emulates."""

import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.errors import PrerequisiteError, UsageError
from harness.launchers.base import Command, Launch, Launcher
from harness.system import process

_FOR_THE_PROGRAM = ("LD_PRELOAD", "LD_LIBRARY_PATH")


class Qemu(Launcher):
    def __init__(self, cpu: str, machine: str) -> None:
        names = (f"qemu-{machine}", f"qemu-{machine}-static")
        if not (program := next(filter(None, map(shutil.which, names)), None)):
            raise PrerequisiteError(f"run.emulate needs {names[0]}", "Install qemu-user, which only Linux has.")
        self._argv = [program, "-cpu", _spelled(program, cpu)]
        self._libraries = {}
        if machine != platform.machine():
            self.why_no_preload = f"the tracer is built for {platform.machine()}, and the program for {machine}"
            if (folder := Path(f"/usr/{machine}-linux-gnu")).is_dir():  # where Debian's cross compilers put them
                self._libraries = {"QEMU_LD_PREFIX": str(folder)}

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
