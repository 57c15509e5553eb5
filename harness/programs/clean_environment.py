"""A folder and an environment in which llama.cpp finds only the inputs that the harness gives it."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.system import environment


@dataclass(frozen=True)
class Sandbox:
    cwd: Path
    """Empty, because llama.cpp loads any libggml-* in its working directory as a backend."""
    env: Mapping[str, str]


@contextmanager
def sandbox(backend: str, settings: Mapping[str, str]) -> Iterator[Sandbox]:
    """Yield an empty working folder, and an environment that hides the user's llama.cpp config file."""
    with tempfile.TemporaryDirectory(prefix="llama-harness-") as name:
        cwd, config = Path(name, "cwd"), Path(name, "config")
        cwd.mkdir()
        env = environment.for_backend(backend, settings)
        theirs = Path(env.get("XDG_CONFIG_HOME") or Path(env.get("HOME", "~")).expanduser() / ".config")
        if os.path.lexists(theirs / "llama.cpp"):
            # No flag turns the user's config file off. Drivers keep settings here too, so those are linked back in.
            config.mkdir()
            for entry in theirs.iterdir():
                if entry.name != "llama.cpp":
                    (config / entry.name).symlink_to(entry.absolute())
            env["XDG_CONFIG_HOME"] = str(config)
        yield Sandbox(cwd, env)
