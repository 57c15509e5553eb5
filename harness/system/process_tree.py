"""Find and kill everything that a child process started."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

MARK = "HARNESS_CHILD_MARK"
"""A variable with another value for each child. It identifies descendants that have left the child's session."""

# These start on demand, detach, and then serve the user's other programs too.
SHARED_DAEMONS = ("sccache", "ssh", "gpg-agent")
_BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


@dataclass(frozen=True)
class Tree:
    """A child that leads a session, and its descendants."""

    leader: int | None
    mark: str | None = None
    older: frozenset[int] = frozenset()
    """The pids that existed before the child. Their environments are not read."""

    def kill(self) -> None:
        """Kill the tree, and wait until it is gone."""
        # Ninja gives each compiler a process group of its own, so killing one group would not do.
        deadline = time.monotonic() + 10
        while (members := self.members()) and time.monotonic() < deadline:
            for member in members:
                with suppress(psutil.Error):
                    member.kill()
            time.sleep(0.01)

    def members(self) -> set[psutil.Process]:
        members: set[psutil.Process] = set()
        seen: set[int] = set()
        for _ in range(3):  # a daemon forks and exits, and its child may be missing from the list of pids
            if not (pids := set(psutil.pids()) - seen):
                break
            seen |= pids
            for pid in pids:
                with suppress(OSError, psutil.Error):
                    if self._holds(pid) and (member := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                        members |= {member, *member.children(recursive=True)}
        return members

    def _holds(self, pid: int) -> bool:
        if os.getsid(pid) == self.leader:
            return True
        if not self.mark or pid in self.older:
            return False
        process = psutil.Process(pid)
        return _environment_of(process).get(MARK) == self.mark and process.name() not in SHARED_DAEMONS


def _environment_of(process: psutil.Process) -> dict[str, str]:
    """Read a process's environment. In the middle of an exec, it and the command line are both empty."""
    if found := process.environ():
        return found
    deadline = time.monotonic() + 0.5
    while process.status() in _BUSY and not process.cmdline() and time.monotonic() < deadline:
        time.sleep(0.002)
    return process.environ()
