"""What a vendor's toolkit can change in a build. The defaults suit a backend that needs nothing."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.schema.printed import Finding

Commands = Mapping[str, Sequence[str]]
"""Each language's compiler, with its arguments."""


@dataclass(frozen=True)
class Setup:
    """What a build needs in order to use a toolkit."""

    env: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    library_folders: tuple[Path, ...] = ()


class Toolkit:
    native_architecture: str | None = None
    """The value that makes CMake take the architectures from this host's GPUs, where CMake needs one."""

    def compiler_paths(self, language: str, env: Mapping[str, str]) -> Iterator[str]:
        """Yield where the toolkit's own tools say that a compiler is."""
        return iter(())

    def set_up(self, commands: Commands, env: Mapping[str, str]) -> Setup:
        return Setup()

    def defaults_to_host_gpus(self, options: Mapping[str, str]) -> bool:
        """Whether llama.cpp builds for this host's GPUs when the options name no architecture."""
        return False

    def gpu_code(self, binaries: Iterable[Path]) -> tuple[str, ...] | None:
        """Return the architectures that binaries built elsewhere hold code for, or `None` if that cannot be listed."""
        return None

    def explain_driver_error(self, message: str, detail: str) -> Finding | None:
        """Return the cause of an error that the device probe printed, if it is known."""
        return None
