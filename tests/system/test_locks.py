import os
import pwd
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from harness.system import locks
from harness.system.progress import SILENT, Progress

HOLD = """
import sys
from harness.system import locks, progress
sys.argv = ["/bin/llama-harness", "bench", *sys.argv[1:]]
with locks.reserve_host(progress.SILENT):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def lock(own_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_HARNESS_LOCK", str(tmp_path / "lock"))
    return str(tmp_path / "lock")


class KillsTheHolder(Progress):
    def __init__(self, holder):
        self.holder, self.titles = holder, []

    @contextmanager
    def step(self, title):
        self.titles.append(title)
        self.holder.kill()
        yield


@pytest.mark.parametrize(
    ("args", "command"), [(["cuda", "--set", "run.env.KEY=hunter2"], "bench cuda"), (["http://me:hunter2@x"], "bench")]
)
def test_a_waiting_command_names_the_holder_without_its_secrets(lock, tmp_path, args, command):
    with subprocess.Popen([sys.executable, "-c", HOLD, *args], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert not any("hunter2" in path.read_text() for path in tmp_path.glob("lock*"))
        with locks.share_host(progress := KillsTheHolder(holder)):
            holder.wait()
            assert re.findall(r"pid (\d+)", locks._holders_of(lock)) == [str(os.getpid())]
    who = f"`llama-harness {command}` (pid {holder.pid}, user {pwd.getpwuid(os.getuid()).pw_name})"
    assert re.search(rf"Held by {re.escape(who)} since \d{{4}}-\d\d-\d\d \d\d:\d\d", progress.titles[0])
    assert sorted(path.name for path in tmp_path.glob("lock*")) == ["lock", "lock.gate"]


def test_every_sharer_is_named(lock):
    with locks.share_host(SILENT), locks.share_host(SILENT):
        assert locks._holders_of(lock).count("since") == 2
    assert locks._holders_of(lock) == ""
