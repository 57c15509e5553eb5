"""Finds the processes on this host that listen at a server's address, and those that write its log."""

import os
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.observers.live_process import mapped_names
from harness.schema.settings import WILDCARDS, is_loopback
from harness.system import files

_CLOCK_BOOTTIME = 7  # some builds of Python, such as conda's 3.11, lack this constant of Linux
_CLOCK_TICK = 0.011
"""The kernel rounds the start of a process down to 10 ms, so a file that was written just before can seem newer."""


class Binding(NamedTuple):
    """A listening TCP socket."""

    pid: int | None
    """`None` for another user's process."""
    address: str
    port: int


class Writer(NamedTuple):
    """A process that has a file open for writing."""

    pid: int
    appends: bool | None
    """Whether it opened the file with O_APPEND. `None` where the system does not tell."""
    is_server: bool
    """Whether it is a llama-server that listens."""


@dataclass(frozen=True)
class Listener:
    """A llama-server of this host that someone else has started."""

    pid: int
    address: str
    port: int
    started: float
    cwd: Path | None
    """`None` in a container, where the same path is another file."""
    mapped: frozenset[str]
    """The paths of the files that it has mapped."""

    def env(self) -> dict[str, str]:
        with suppress(psutil.Error, OSError):
            return psutil.Process(self.pid).environ()
        return {}

    @property
    def models(self) -> list[str]:
        """The GGUF files that it has mapped."""
        return sorted(name for name in self.mapped if name.removesuffix(" (deleted)").lower().endswith(".gguf"))

    def may_have_another(self, path: Path) -> bool:
        """Whether the file that the server loaded from `path` may have been replaced, written to or removed since."""
        real = os.path.realpath(path)
        if f"{real} (deleted)" in self.mapped or not path.is_file():
            return True
        # Unlike the time of modification, ctime is not kept by mv or cp -p.
        if path.stat().st_ctime > self.started + _CLOCK_TICK:
            return True
        if real in self.mapped:  # beside another model, it may be mapped as the draft model
            return bool(set(self.models) - {real}) and _was_redirected(path, self.started + _CLOCK_TICK)
        if any(name.removesuffix(" (deleted)").endswith(f"/{path.name}") for name in self.mapped):
            return True  # its folder was swapped
        # If the server has mapped another model, a link that was made as it started may have led there.
        return _was_redirected(path, self.started + (-_CLOCK_TICK if self.models else _CLOCK_TICK))


def _was_redirected(path: Path, since: float) -> bool:
    """Whether a link on the way to a file was made, or a folder on that way was renamed, after `since`."""
    for step in (path, *path.parents):
        status = step.lstat()
        if step.is_symlink():
            if status.st_ctime > since or _was_redirected(step.parent.resolve() / step.readlink(), since):
                return True
        # A new entry sets both times of a folder. A new name sets only its ctime.
        elif step.is_dir() and status.st_ctime > since and status.st_ctime_ns != status.st_mtime_ns:
            return True
    return False


def find_listener(host: str, port: int) -> Listener | None:
    """Return the llama-server that receives requests to an address.

    `None` if several processes listen, or the server is on another host, behind a proxy or a tunnel, or another user's.
    """
    return describe_listener(find_bindings(host, port))


def find_bindings(host: str, port: int) -> list[Binding]:
    """Return a socket of each process on this host that may receive a connection to an address."""
    try:
        addresses = sorted({str(each[4][0]) for each in socket.getaddrinfo(host, port)})
    except (OSError, UnicodeError):
        return []
    own = {each.address for card in psutil.net_if_addrs().values() for each in card}
    targets = [WILDCARDS.get(address, address) for address in addresses]  # a connection to 0.0.0.0 goes to loopback
    if not all(is_loopback(address) or address in own for address in targets):
        return []
    on_port = sorted((each for each in _listening_sockets() if each.port == port), key=str)
    by_address = [_receivers(address, on_port) for address in targets]
    found = [each for receivers in by_address for each in receivers]
    if not any(_is_llama(each.pid) for each in found):  # Docker starts one proxy for each address of `localhost`
        found = max(by_address, key=len)
    return list({each.pid: each for each in found}.values())


def describe_listener(bindings: list[Binding]) -> Listener | None:
    """Return the process behind `bindings`, if there is exactly one and it is a llama-server that can be examined."""
    if len(bindings) != 1 or (pid := bindings[0].pid) is None:
        return None
    with suppress(psutil.Error, OSError, ValueError):
        process, proc = psutil.Process(pid), Path(f"/proc/{pid}")
        if _is_llama(pid):
            is_contained = proc.exists() and not (proc / "root").samefile("/")
            cwd = None if is_contained else Path(process.cwd())
            mapped = frozenset(line.split(maxsplit=5)[-1] for line in files.read_fact(proc / "maps").splitlines())
            return Listener(pid, bindings[0].address, bindings[0].port, _start_of(process), cwd, mapped)
    return None


def find_writers(path: Path) -> list[Writer]:
    """Return each use of a file for writing, by the processes that this user may examine."""
    writers, name = [], Path(os.path.realpath(path)).name
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError, ValueError):
            for each in process.open_files():
                flags: int | None = getattr(each, "flags", None)  # only Linux reports them
                is_written = flags is None or flags & (os.O_WRONLY | os.O_RDWR)
                if is_written and Path(each.path).name == name and path.samefile(each.path):
                    appends = None if flags is None else bool(flags & os.O_APPEND)
                    is_server = _is_llama(process.pid) and bool(_sockets_of(process))
                    writers.append(Writer(process.pid, appends, is_server))
    return writers


def _receivers(address: str, on_port: list[Binding]) -> list[Binding]:
    """Choose as the kernel does: the exact address, then the wildcard of its family, then IPv6's wildcard for IPv4."""
    for bound in (address, "::") if ":" in address else (address, "0.0.0.0", "::"):
        if found := [each for each in on_port if each.address == bound]:
            return found
    return []


def _listening_sockets() -> list[Binding]:
    with suppress(psutil.Error, OSError):
        listening = (each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN)
        return [Binding(each.pid, *each.laddr) for each in listening if each.laddr]
    # macOS lists all sockets only for root.
    return [each for process in psutil.process_iter() for each in _sockets_of(process)]


def _sockets_of(process: psutil.Process) -> list[Binding]:
    with suppress(psutil.Error, OSError, ValueError):
        listening = (each for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN)
        return [Binding(process.pid, *each.laddr) for each in listening if each.laddr]
    return []


def _is_llama(pid: int | None) -> bool:
    with suppress(psutil.Error):
        if pid is not None:
            name = psutil.Process(pid).name()
            return "llama" in name or any(each.startswith("libllama.") for each in mapped_names(pid))
    return False


def _start_of(server: psutil.Process) -> float:
    started = server.create_time()
    if sys.platform == "linux":  # where psutil counts from a time of boot in whole seconds
        started += time.time() - time.clock_gettime(_CLOCK_BOOTTIME) - psutil.boot_time()
    return started
