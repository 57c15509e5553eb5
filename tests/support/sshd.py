"""A real sshd on the loopback address, with two users of its own as hosts."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.command import lacking, need, wait_for
from tests.support.servers import free_port

# OpenSSH finds ~/.ssh/config by the user's entry, whatever HOME says. With the file `cut` it goes to a closed port.
SSH = """\
#!/bin/sh
echo "$*" >> {folder}/calls
[ -e {folder}/cut ] && set -- -p {closed} "$@"
exec {ssh} -F {folder}/config "$@"
"""


@dataclass
class Hosts:
    folder: Path
    """Everyone can read it, and write to its `open`."""

    def home(self, name):
        return self.folder / name

    @property
    def path(self):
        return f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"


@contextmanager
def hosts():
    """`one` and `two` work, `jumped` is `two` behind `one`, `dead` is a closed port and `stranger` has no known key."""
    if os.geteuid():
        lacking("only root can add the users")
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin") or lacking("sshd is not installed")
    with tempfile.TemporaryDirectory(dir="/tmp") as name, ExitStack() as at_end:
        (folder := Path(name)).chmod(0o755)
        (folder / "open").mkdir()
        (folder / "open").chmod(0o777)
        for key in ("host", "client"):
            subprocess.run([need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        users = {each: f"harness-{each}-{secrets.token_hex(3)}" for each in ("one", "two")}
        for each, user in users.items():
            subprocess.run(["useradd", "-m", "-d", folder / each, "-s", "/bin/bash", "-p", "*", user], check=True)
            at_end.callback(subprocess.run, ["userdel", "--force", user], check=False, capture_output=True)
            (folder / each / ".bash_profile").write_text("printf 'Welcome'\n")
        port = _write_settings(folder, users)
        Path("/run/sshd").mkdir(exist_ok=True)
        daemon = at_end.enter_context(subprocess.Popen([sshd, "-D", "-f", folder / "sshd_config"]))
        at_end.callback(daemon.terminate)
        wait_for(lambda: _listens(port))
        yield Hosts(folder)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _write_settings(folder, users):
    port, closed = free_port(), free_port()
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/client.pub\n"
        f"StrictModes no\nPidFile none\nAllowUsers {' '.join(users.values())}\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host two jumped\nUser {users['two']}\nHost jumped\nProxyJump one\nHost dead\nPort {closed}\n"
        f"Host stranger\nUserKnownHostsFile /dev/null\nHost keyless\nPubkeyAuthentication no\n"
        f"Host *\nHostName 127.0.0.1\nPort {port}\nUser {users['one']}\nIdentityFile {folder}/client\n"
        f"IdentitiesOnly yes\nUserKnownHostsFile {folder}/known\n"
    )
    (folder / "bin").mkdir()
    (folder / "bin/ssh").write_text(SSH.format(folder=folder, closed=closed, ssh=need("ssh")))
    (folder / "bin/ssh").chmod(0o755)
    return port
