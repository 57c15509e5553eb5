"""The process on this host that listens at a server's address."""

import os
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.schema.server_settings import WILDCARDS, is_loopback
from harness.system import files

_CLOCK_TICK = 0.05


@dataclass(frozen=True)
class Listener:
    """A llama-server of this host that someone else has started."""

    port: int
    started: float
    cwd: Path | None
    """Null in a container, where the same path is another file."""
    mapped: frozenset[str]

    def may_have_another(self, path: Path) -> bool:
        """Whether the file that it loaded from `path` may have been replaced, written to or removed since."""
        real = os.path.realpath(path)
        if f"{real} (deleted)" in self.mapped or not path.is_file():
            return True
        # Unlike the time of modification, ctime is not kept by mv or cp -p.
        times = [path.stat().st_ctime]
        if real not in self.mapped:
            if any(name.removesuffix(" (deleted)").endswith(f"/{path.name}") for name in self.mapped):
                return True  # its folder was swapped
            times += [link.lstat().st_ctime for link in (path, *path.parents) if link.is_symlink()]
        return max(times) > self.started + _CLOCK_TICK


def find_listener(host: str, port: int) -> Listener | None:
    """None for a server on another host, behind a proxy or a tunnel, or of another user."""
    try:
        addresses = {str(each[4][0]) for each in socket.getaddrinfo(host, port)}
    except OSError:
        return None
    own = {each.address for card in psutil.net_if_addrs().values() for each in card}
    if not all(is_loopback(address) or address in own for address in addresses):
        return None
    bound = {(address, port) for address in (*addresses, *WILDCARDS)}
    for each in psutil.process_iter():
        with suppress(psutil.Error, OSError, ValueError):
            sockets = each.net_connections("tcp") if "llama" in each.name() else ()
            if any(c.status == psutil.CONN_LISTEN and c.laddr in bound for c in sockets):
                proc = Path(f"/proc/{each.pid}")
                is_contained = proc.exists() and not (proc / "root").samefile("/")
                mapped = frozenset(line.split(maxsplit=5)[-1] for line in files.read_fact(proc / "maps").splitlines())
                return Listener(port, _start_of(each), None if is_contained else Path(each.cwd()), mapped)
    return None


def _start_of(server: psutil.Process) -> float:
    started = server.create_time()
    if sys.platform == "linux":  # where psutil counts from a time of boot in whole seconds
        started += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return started
