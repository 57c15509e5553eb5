"""A llama-server of our own: started, watched, and stopped unless it is kept."""

import errno
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from harness.errors import StageError
from harness.launchers.base import Launch, Live
from harness.parsers.server_answers import RequestError
from harness.programs.clean_environment import Sandbox
from harness.redaction import Secrets
from harness.schema.settings import CLIENT_PORT, WILDCARDS, ServerSettings
from harness.system import process

_SECONDS_FOR_A_LIMIT = 300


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
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        with socket.create_server((settings.host, wanted), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        in_use = error.errno == errno.EADDRINUSE
        summary = f"port {wanted} is in use" if in_use else f"cannot listen on {settings.host}:{wanted}: {error}"
        hint = "Stop the program that holds it, or set server.port." if in_use else "Check server.host and server.port."
        raise StageError("runtime-environment", "server", summary, hint) from None


@contextmanager
def serving(argv: process.Argv, port: int, box: Sandbox, log: Path, kept: Secrets | None = None) -> Iterator[Running]:
    """Run a server. It writes to `Running.log`, and `log` gets the content when the block ends.

    Only a server that is given `kept`, the secrets to hide in its log, may be left running with `launch.keep`.
    """
    with ExitStack() as always, ExitStack() as unless_kept:  # a signal during one callback does not skip the others
        command = (launch := always.enter_context(box.launch(argv, serves=True))).command
        live, output = _private_log(log, kept, always, unless_kept) if kept else _plain_log(log, unless_kept)
        with output:
            child = process.launch(command.argv, env=command.env, cwd=command.cwd, log=output)
        running, over = Running(child, port, live, launch), threading.Event()
        always.callback(process.release, child.pid)
        unless_kept.callback(_stop, running)
        threading.Thread(target=_limit_output, args=(running, over), daemon=True).start()
        try:
            yield running
        finally:
            over.set()
        if launch.keep:
            assert kept
            shutil.copyfile(live, log)
            unless_kept.pop_all()


def _plain_log(log: Path, at_end: ExitStack) -> tuple[Path, IO[bytes]]:
    """Open a file one folder down. Beside the record, it would be replaced when its secrets are hidden."""
    live = log.parent / "live" / log.name
    live.parent.mkdir()
    at_end.callback(live.parent.rmdir)
    at_end.callback(live.replace, log)
    return live, live.open("ab")


def _private_log(log: Path, secrets: Secrets, always: ExitStack, unless_kept: ExitStack) -> tuple[Path, IO[bytes]]:
    """Open a pipe to a file in a temporary folder, which nobody else can read or copy with the records."""
    from harness.system import kept_log  # compiles patterns that most runs never need

    live = Path(tempfile.mkdtemp(prefix="llama-harness-server-"), log.name)
    unless_kept.callback(shutil.rmtree, live.parent)
    writer = always.enter_context(kept_log.writing(live, secrets))
    unless_kept.callback(shutil.copyfile, live, log)

    @unless_kept.callback
    def await_last_lines() -> None:
        with suppress(subprocess.TimeoutExpired):
            writer.wait(10)

    assert writer.stdin
    return live, writer.stdin


def _limit_output(running: Running, over: threading.Event) -> None:
    """The limit grows with time, because a soak's requests are logged too."""
    started = time.monotonic()
    while not over.wait(0.1):
        limit = process.MAX_OUTPUT_BYTES * (1 + (time.monotonic() - started) // _SECONDS_FOR_A_LIMIT)
        with suppress(FileNotFoundError):  # moved, as the run ends
            if running.log.stat().st_size > limit:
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
