"""Start a script with the Python that has llama-cpp-python."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.launchers.base import Command, Launch, Launcher


@dataclass
class Interpreter(Launcher):
    python: Path
    site: Path
    """The folder that holds the package. The script searches it first."""

    @contextmanager
    def launch(self, command: Command) -> Iterator[Launch]:
        argv = (str(self.python), "-E", "-B", *command.argv)
        env = {**command.env, "HARNESS_BINDING_SITE": str(self.site)}
        yield Launch(command._replace(argv=argv, env=env), executable=None)
