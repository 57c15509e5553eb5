"""Start programs in a container. Each file that a command names is mounted read-only, at its own path."""

import csv
import io
import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from harness.backends import BACKENDS
from harness.launchers.base import Command, Launch, Launcher, Live
from harness.recipe.inputs import files_named_by
from harness.schema.artifact import Image
from harness.system.containers import Engine

_SHELL = "/bin/sh"
_LISTS = ("LD_PRELOAD", "LD_LIBRARY_PATH")
_WRITTEN_FOLDERS = ("HARNESS_TRACE_FOLDER", "HARNESS_PROBE_FOLDER")
_SIGNALLED = 128


@dataclass
class Container(Launcher):
    engine: Engine
    image: Image
    backend: str
    options: Sequence[str]
    """The user's own."""
    folders: Sequence[Path] = ()
    """Folders of this host that hold the programs, where the image does not."""

    def environment(self, backend: str, settings: Mapping[str, str]) -> dict[str, str]:
        """Of this host's variables, only those that choose devices mean the same in a container."""
        chosen = {name: os.environ.get(name, "/") for name in BACKENDS[backend].driver_variables}
        return {name: value for name, value in chosen.items() if "/" not in value} | dict(settings)

    @contextmanager
    def launch(self, command: Command) -> Iterator[Launch]:
        with self.engine.container() as name, tempfile.NamedTemporaryFile("w", prefix="llama-harness-") as variables:
            # In a file, so that no secret is on a command line.
            variables.writelines(f"{key}={value}\n" for key, value in self._variables(command).items())
            variables.flush()
            program, *args = _redirected(command)
            argv = (
                *(self.engine.program, "run", "--rm", "--name", name.text, "--stop-timeout", "0"),
                *("--network", "host" if command.serves else "none", "--security-opt", "label=disable"),
                *(("--interactive", "--tty") if command.terminal_log else ()),
                *(*self._user(), *self._devices(), *self._mounts(command), *self.options),
                *("--env-file", variables.name, "--workdir", str(command.cwd), "--entrypoint", program),
                *(self.image.id, *args),
            )
            # The engine's own output must stay on the terminal, where it relays the container's.
            outer = command._replace(argv=argv, env=dict(os.environ), logged_fds=())
            launch = _InContainer(outer, engine=self.engine, name=name.text)
            try:
                yield launch
            finally:
                name.keep = launch.keep

    def _variables(self, command: Command) -> dict[str, str]:
        own = self.image.env
        joined = {name: f"{command.env[name]}:{own[name]}" for name in _LISTS if name in command.env and name in own}
        return {**command.env, **joined, "XDG_CONFIG_HOME": str(command.cwd)}

    def _user(self) -> list[str]:
        """Run as this user, who can then examine the process and remove its files. In Podman that is user 0."""
        if self.engine.is_podman:
            return ["--user", "0", *(("--group-add", "keep-groups") if os.getuid() else ())]
        return ["--user", f"{os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]

    def _devices(self) -> Iterator[str]:
        """A device that this host lacks is left out. The run then shows that llama.cpp found none."""
        backend = BACKENDS[self.backend]
        for flag, value in pairwise(backend.container_options):
            yield from (flag, value) if flag == "--device" and Path(value).exists() else ()
        if backend.nvidia_capabilities and any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
            yield from ("--device", "nvidia.com/gpu=all") if self.engine.is_podman else ("--gpus", "all")
            yield from ("--env", f"NVIDIA_DRIVER_CAPABILITIES={backend.nvidia_capabilities}")

    def _mounts(self, command: Command) -> Iterator[str]:
        named = (Path(command.env[name]) for name in _WRITTEN_FOLDERS if name in command.env)
        written = {command.cwd, *command.writes, *named}
        read = {*self.folders, *files_named_by([*command.argv[1:], *command.env.values()])}
        for path in sorted(written | read):
            if path in written or not any(map(path.is_relative_to, written)):
                fields = ["type=bind", f"source={path.resolve()}", f"target={path.absolute()}"]
                yield from ("--mount", _as_csv([*fields, *(() if path in written else ("readonly",))]))


@dataclass
class _InContainer(Launch):
    engine: Engine = field(kw_only=True)
    name: str = field(kw_only=True)

    def find(self, child: int) -> Live | None:
        said = self.engine.ask("inspect", "--format", "{{.State.Pid}}", self.name).last_line
        pid = int(said) if said.isdigit() else 0
        # An engine in a virtual machine gives the id of one of that machine's processes.
        return Live(pid, f"/proc/{pid}/root") if pid and _is_contained(pid) else None

    def status(self, of_child: int) -> int:
        return _SIGNALLED - of_child if _SIGNALLED < of_child < _SIGNALLED + 32 else of_child


def _is_contained(pid: int) -> bool:
    root = Path(f"/proc/{pid}/root")
    return os.access(root, os.R_OK) and not root.samefile("/")


def _redirected(command: Command) -> tuple[str, ...]:
    """A container's terminal has stdout and stderr together, so the log is parted from the screen inside."""
    if not command.terminal_log:
        return command.argv
    log = shlex.quote(str(command.terminal_log.absolute()))
    return _SHELL, "-c", f'exec "$@" {" ".join(f"{fd}>>{log}" for fd in command.logged_fds)}', "sh", *command.argv


def _as_csv(fields: Sequence[str]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="").writerow(fields)
    return text.getvalue()
