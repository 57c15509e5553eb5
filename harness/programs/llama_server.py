"""A llama-server of our own: started, watched, and stopped unless it is kept."""

import errno
import shutil
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.errors import StageError
from harness.launchers.base import Launch, Live
from harness.parsers.server_answers import RequestError
from harness.programs.clean_environment import Sandbox
from harness.schema.server_settings import CLIENT_PORT, WILDCARDS, ServerSettings
from harness.system import process


@dataclass
class Running:
    child: subprocess.Popen[bytes]
    port: int
    log: Path
    launch: Launch
    flooded: bool = False
    """It was ended for printing without end."""

    def status(self, wait: float = 0) -> int | None:
        """Null while it runs. A server that has dropped a connection may take a moment to end."""
        with suppress(subprocess.TimeoutExpired):
            return self.launch.status(self.child.wait(wait))
        return None

    def process(self) -> Live | None:
        return self.launch.find(self.child.pid)

    def check_alive(self) -> None:
        if self.status() is not None:
            raise RequestError("it ended")

    def is_listening(self) -> bool:
        """Until this very process holds the port, whatever answers there is another program."""
        self.check_alive()
        with suppress(psutil.Error):
            sockets = psutil.Process(live.pid).net_connections("tcp") if (live := self.process()) else ()
            return any(each.status == psutil.CONN_LISTEN and each.laddr.port == self.port for each in sockets)
        return False


def url_of(host: str, port: int) -> str:
    reachable = WILDCARDS.get(host, host)
    return f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"


def free_port(settings: ServerSettings) -> int:
    wanted = settings.port or (CLIENT_PORT if settings.client else 0)
    try:
        with socket.create_server(
            (settings.host, wanted), family=socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        ) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        in_use = error.errno == errno.EADDRINUSE
        summary = f"port {wanted} is in use" if in_use else f"cannot listen on {settings.host}:{wanted}: {error}"
        hint = "Stop the program that holds it, or set server.port." if in_use else "Check server.host and server.port."
        raise StageError("runtime-environment", "server", summary, hint) from None


@contextmanager
def serving(argv: process.Argv, port: int, box: Sandbox, log: Path) -> Iterator[Running]:
    """The server writes one folder down, and `log` is a copy: a kept server must not change a hashed file."""
    live = log.parent / "live" / log.name
    live.parent.mkdir()
    with ExitStack() as always:  # a signal during one callback does not skip the others
        command = (launch := always.enter_context(box.launch(argv, serves=True))).command
        running = Running(process.launch(command.argv, env=command.env, cwd=command.cwd, log=live), port, live, launch)
        over = threading.Event()
        threading.Thread(target=_limit_output, args=(running, over), daemon=True).start()
        always.callback(process.release, running.child.pid)
        with ExitStack() as unless_kept:
            unless_kept.callback(live.parent.rmdir)
            unless_kept.callback(live.replace, log)
            unless_kept.callback(_stop, running)
            try:
                yield running
            finally:
                over.set()
            if launch.keep:
                shutil.copyfile(live, log)
                unless_kept.pop_all()


def _limit_output(running: Running, over: threading.Event) -> None:
    while not over.wait(0.1):
        with suppress(FileNotFoundError):  # moved, as the run ends
            if running.log.stat().st_size > process.MAX_OUTPUT_BYTES:
                running.flooded = True
                process.end_tree(running.child.pid)
                return


def _stop(running: Running) -> None:
    try:
        running.child.terminate()  # lets it finish its log
        running.status(wait=3)
    finally:
        process.end_tree(running.child.pid)
        running.child.wait()
