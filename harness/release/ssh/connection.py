"""One request to a host's agent, through the system's OpenSSH. All but the agent's length goes over stdin."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from harness.errors import PrerequisiteError
from harness.release.ssh import agent
from harness.schema.matrix import Host

SOURCE = Path(agent.__file__).read_text(encoding="ascii")
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=15",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
)
_NO_CONNECTION = 255
_LONGEST_REPLY = 32 << 20


class HostError(Exception):
    def __init__(self, text: str, is_unreachable: bool = False) -> None:
        super().__init__(text)
        self.is_unreachable = is_unreachable


@dataclass
class Connection:
    host: Host
    _running: set[subprocess.Popen[bytes]] = field(default_factory=set)

    def ask(self, do: str, sending: Iterable[bytes] = (), **request: object) -> dict[str, Any]:
        """Return the last reply."""
        return [reply for reply, _ in self.replies(do, sending, **request)][-1]

    def replies(
        self, do: str, sending: Iterable[bytes] = (), **request: object
    ) -> Iterator[tuple[dict[str, Any], IO[bytes]]]:
        """Yield each reply, with the stream on which a file may follow. Raises `HostError`."""
        line = json.dumps({"do": do, "folder": self.host.folder, **request})
        # A master connection that stays up would keep a pipe for stderr open.
        with tempfile.TemporaryFile() as errors, self._start(errors) as ssh:
            assert ssh.stdin and ssh.stdout  # noqa: PT018
            self._running.add(ssh)
            try:
                with suppress(BrokenPipeError), ssh.stdin:
                    ssh.stdin.write(f"{SOURCE}{line}\n".encode())
                    ssh.stdin.writelines(sending)
                for reply in _read(ssh.stdout):
                    if "end" in reply:
                        return
                    yield reply, ssh.stdout
                status = ssh.wait()
            finally:
                self._running.discard(ssh)
                ssh.kill()
            errors.seek(0)
            said = " ".join(errors.read().decode(errors="replace").strip().splitlines()[-2:])[:300]
        raise HostError(said or "the connection ended", is_unreachable=status == _NO_CONNECTION or status < 0)

    def hang_up(self) -> None:
        for ssh in list(self._running):
            ssh.kill()

    def _start(self, errors: IO[bytes]) -> subprocess.Popen[bytes]:
        if not (ssh := shutil.which("ssh")):
            raise PrerequisiteError("ssh is not installed", "Install OpenSSH's client.")
        # A login shell has the PATH on which the user finds Python and the toolchain.
        python = f"{self.host.python} -c {shlex.quote(f'import sys; exec(sys.stdin.buffer.read({len(SOURCE)}))')}"
        command = f'exec "$SHELL" -lc {shlex.quote(f"exec {python}")}'
        argv = [ssh, "-T", *(f"-o{each}" for each in _OPTIONS), "--", self.host.ssh, command]
        # BatchMode does not reach a jump host. Without a terminal or an askpass program, that cannot ask either.
        env, pipe = {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}, subprocess.PIPE
        return subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=errors, env=env, start_new_session=True)


def _read(stream: IO[bytes]) -> Iterator[dict[str, Any]]:
    while line := stream.readline(_LONGEST_REPLY):
        if line.startswith(agent.MARK.encode()) and line.endswith(b"\n"):
            reply = json.loads(line[len(agent.MARK) :])
            if "error" in reply:
                raise HostError(str(reply["error"]))
            yield reply
