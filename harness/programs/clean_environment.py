"""A folder and an environment in which llama.cpp finds only the inputs that the harness gives it."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.launchers.base import Command, Launch, Launcher
from harness.system import process


@dataclass(frozen=True)
class Sandbox:
    cwd: Path
    """Empty, because llama.cpp loads any libggml-* in its working directory as a backend."""
    env: Mapping[str, str]
    launcher: Launcher

    def launch(self, argv: process.Argv, **about: Any) -> AbstractContextManager[Launch]:
        """`about` are further fields of the `Command`."""
        return self.launcher.launch(Command(tuple(map(str, argv)), self.env, self.cwd, **about))

    def run(
        self,
        argv: process.Argv,
        *,
        writes: tuple[Path, ...] = (),
        in_cwd: bool = False,
        started: Callable[[int], None] | None = None,
        **options: Any,
    ) -> process.Finished:
        """Run a program to its end. `started` is given the id of its process, and `options` go to `process.run`."""
        with self.launch(argv, writes=writes, in_cwd=in_cwd) as launch:
            command = launch.command
            if started:
                options["started"] = lambda child: started(_await_process(launch, child))
            done = process.run(command.argv, env=command.env, cwd=command.cwd, **options)
            return replace(done, status=launch.status(done.status))

    def with_env(self, variables: Mapping[str, str]) -> "Sandbox":
        return replace(self, env={**self.env, **variables})


def _await_process(launch: Launch, child: int) -> int:
    """A container takes a moment to start."""
    deadline = time.monotonic() + 5
    while not (live := launch.find(child)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return live.pid if live else child


@contextmanager
def sandbox(
    backend: str, settings: Mapping[str, str], launcher: Launcher, library_path: Iterable[Path] = ()
) -> Iterator[Sandbox]:
    """Yield an empty working folder, and an environment that hides the user's llama.cpp config file."""
    with tempfile.TemporaryDirectory(prefix="llama-harness-") as name:
        cwd, config = Path(name, "cwd"), Path(name, "config")
        cwd.mkdir()
        env = launcher.environment(backend, settings)
        if folders := list(map(str, library_path)):
            env["LD_LIBRARY_PATH"] = ":".join(filter(None, [env.get("LD_LIBRARY_PATH"), *folders]))
        theirs = Path(env.get("XDG_CONFIG_HOME") or Path(env.get("HOME", "~")).expanduser() / ".config")
        if os.path.lexists(theirs / "llama.cpp"):
            # No flag turns the user's config file off. Drivers keep settings here too, so those are linked back in.
            config.mkdir()
            for entry in theirs.iterdir():
                if entry.name != "llama.cpp":
                    (config / entry.name).symlink_to(entry.absolute())
            env["XDG_CONFIG_HOME"] = str(config)
        yield Sandbox(cwd, env, launcher)
