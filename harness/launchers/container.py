"""Start programs in a container. Each file that a command names is mounted read-only, at its own path."""

import csv
import io
import os
import shlex
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import psutil

from harness.backends import BACKENDS
from harness.errors import PrerequisiteError
from harness.launchers.base import Command, Launch, Launcher, Live
from harness.recipe.inputs import files_named_by
from harness.schema.build import Image
from harness.system.containers import Engine

_SHELL = "/bin/sh"
_LISTS = ("LD_PRELOAD", "LD_LIBRARY_PATH")
_WRITTEN_FOLDERS = ("HARNESS_TRACE_FOLDER", "HARNESS_PROBE_FOLDER")
_SIGNALLED = 128
_MARK = "HARNESS_CONTAINER"
_SECONDS_TO_APPEAR = 10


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
            variables.writelines(f"{key}={value}\n" for key, value in self._variables(command, name.text).items())
            variables.flush()
            program, *args = _redirected(command)
            argv = (
                *(self.engine.program, "run", "--rm", "--name", name.text, "--stop-timeout", "0"),
                "--no-healthcheck",  # the official one would ask port 8080 of this host
                *("--network", "host" if command.serves else "none", "--security-opt", "label=disable"),
                # The engine's own copy of a server's log would have its secrets, and no limit.
                *(("--log-driver", "none") if command.serves else ()),
                *(("--interactive", "--tty") if command.terminal_log else ()),
                *(*self._user(), *self._devices(), *self._mounts(command), *self.options),
                # llama.cpp's own images find their libraries only in their working folder.
                *(("--workdir", str(command.cwd)) if self.folders or command.in_cwd else ()),
                *("--env-file", variables.name, "--entrypoint", program, self.engine.image_id, *args),
            )
            # The engine's own output must stay on the terminal, where it relays the container's.
            outer = command._replace(argv=argv, env=dict(os.environ), logged_fds=())
            launch = _InContainer(outer, engine=self.engine, name=name.text)
            try:
                yield launch
            finally:
                name.keep = launch.keep

    def _variables(self, command: Command, name: str) -> dict[str, str]:
        is_moved = command.in_cwd and not self.folders
        layers = (command.env, self.image.env, {"LD_LIBRARY_PATH": self.image.workdir} if is_moved else {})
        lists = {key: ":".join(filter(None, (layer.get(key) for layer in layers))) for key in _LISTS}
        joined = {key: value for key, value in lists.items() if value}
        return {**command.env, **joined, "XDG_CONFIG_HOME": str(command.cwd), _MARK: name}

    def _user(self) -> list[str]:
        """Run as this user, who can then examine the process and remove its files. Without root that is user 0."""
        if self.engine.is_podman:
            return ["--user", "0", *(("--group-add", "keep-groups") if os.getuid() else ())]
        if "name=rootless" in self.engine.settings:
            return ["--user", "0"]
        unmapped = ["--userns=host"] if "name=userns" in self.engine.settings else []
        return [*unmapped, f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]

    def _devices(self) -> Iterator[str]:
        """A device that this host lacks is left out. The run then shows that llama.cpp found none."""
        backend = BACKENDS[self.backend]
        for flag, value in pairwise(backend.container_options):
            yield from (flag, value) if flag == "--device" and Path(value).exists() else ()
        if backend.nvidia_capabilities and any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
            yield from ("--device", "nvidia.com/gpu=all") if self.engine.is_podman else ("--gpus", "all")
            # `--gpus` alone may bring the driver's libraries without the file that names them to Vulkan.
            if "graphics" in backend.nvidia_capabilities and "runtime=nvidia " in self.engine.settings:
                yield "--runtime=nvidia"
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
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while pid := self.engine.process_of(self.name):
            with suppress(psutil.Error):  # an engine in a virtual machine gives an id of that machine
                if psutil.Process(pid).environ().get(_MARK) == self.name:
                    self._check_network(pid)
                    return Live(pid, f"/proc/{pid}/root")
            if time.monotonic() > deadline:
                summary = "the container's process cannot be seen from here, as when the engine is in a virtual machine"
                hint = "Use Podman or Docker Engine on Linux, not Docker Desktop. Or run the harness in the container."
                raise PrerequisiteError(summary, hint)
            time.sleep(0.2)
        return None

    def _check_network(self, pid: int) -> None:
        with suppress(OSError):
            if self.command.serves and not Path(f"/proc/{pid}/ns/net").samefile("/proc/self/ns/net"):
                summary = "the container does not get this host's network, so its server cannot be reached"
                raise PrerequisiteError(summary, "Rootless Docker gives it from version 29.5 on. Or use Podman.")

    def status(self, of_child: int) -> int:
        return _SIGNALLED - of_child if _SIGNALLED < of_child < _SIGNALLED + 32 else of_child


def _redirected(command: Command) -> tuple[str, ...]:
    """A container's terminal has stdout and stderr together, so the log is parted from the screen inside."""
    if not command.terminal_log:
        return command.argv
    log = shlex.quote(str(command.terminal_log.absolute()))
    return _SHELL, "-c", f'exec "$@" {" ".join(f"{fd}>>{log}" for fd in command.logged_fds)}', "sh", *command.argv


def _as_csv(fields: Sequence[str]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="").writerow(fields)
    return text.getvalue()
