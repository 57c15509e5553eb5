"""A real Slurm cluster of one node, on loopback, run by the user who runs the tests."""

import getpass
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.command import need, wait_for
from tests.support.servers import free_port

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=5
SchedulerParameters=batch_sched_delay=0
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000 Features=vulkan
PartitionName=all Nodes=ALL Default=YES State=UP
PartitionName=unseen Nodes=ALL Hidden=YES State=UP
"""


def _program(name):
    return f"/usr/sbin/{name}" if os.access(f"/usr/sbin/{name}", os.X_OK) else need(name)


@contextmanager
def cluster(folder):
    """Yield the variable that leads Slurm's commands to it."""
    host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
    (folder / "slurm.conf").write_text(_CONFIG.format(host=host, ports=ports, user=getpass.getuser(), folder=folder))
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    places = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
    munged = [_program("munged"), "--foreground", "--force", *(f"--{k}={folder / name}" for k, name in places.items())]
    with ExitStack() as daemons, (folder / "daemons.log").open("w") as log:
        for argv in (munged, [_program("slurmctld"), "-D"], [_program("slurmd"), "-D"]):
            daemon = daemons.enter_context(subprocess.Popen(argv, env={**os.environ, **env}, stdout=log, stderr=log))
            daemons.callback(daemon.terminate)
            wait_for((folder / "munge.socket").exists)
        wait_for(lambda: ask(env, "sinfo", "--noheader", "--format=%T") == "idle")
        yield env


def ask(env, *argv):
    return subprocess.run(argv, env={**os.environ, **env}, capture_output=True, text=True, check=False).stdout.strip()
