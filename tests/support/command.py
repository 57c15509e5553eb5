"""Run the command as a user's script would."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from harness.records import store
from harness.verdicts.audit import audit
from tests.support.warm_start import WarmStarts

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
COMMAND = [sys.executable, "-m", "harness"]
MARK = "STARTED_BY_TEST"
ONE_SPEED_TEST = "--set=bench={prefill: {depths: []}, decode: {tokens: 4, depths: [0]}, repetitions: 2}"
# Arguments for extracting a tar file. Python has no filters before 3.11.4, and warns without one from 3.12.
TAR_FILTER = {"filter": "data"} if hasattr(tarfile, "data_filter") else {}


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def failure(self):
        return self.json["failure"]

    def check(self, name):
        return next(check for check in self.json["checks"] if check["name"] == name)


@dataclass
class Harness:
    cwd: Path
    command: tuple = tuple(COMMAND)
    warm_starts: WarmStarts | None = None

    def __call__(self, *args, env=None, code=None, stdin=None, memory=None):
        if memory:
            need_linux("only Linux enforces a limit on the address space")
        args, env, stdin = [*map(str, args)], {**os.environ, **(env or {})}, stdin or b""
        if self.warm_starts and not memory and self.command == tuple(COMMAND) and self.warm_starts.can_run(env):
            done = self.warm_starts.run(args, self.cwd, {name: os.fsdecode(env[name]) for name in env}, stdin)
        else:
            limit = memory and (lambda: resource.setrlimit(resource.RLIMIT_AS, (memory, memory)))
            options = {"cwd": self.cwd, "env": env, "input": stdin, "preexec_fn": limit}
            done = subprocess.run([*self.command, *args], capture_output=True, check=False, **options)
        result = Result(done.returncode, done.stdout.decode(), done.stderr.decode())
        assert "Traceback" not in result.stderr, result.stderr
        assert code is None or result.code == code, result.stderr + result.stdout[-2000:]
        return result

    def verify(self, *args, settings=(), **options):
        return self("verify", *args, *(f"--set={setting}" for setting in settings), "--json", **options)

    def folder(self, result):
        return self.cwd / "logs" / result.json["id"]

    def audit(self, result):
        """Audit the record that a command printed. Return the audit's result and the record's verdict."""
        if self.command != tuple(COMMAND):  # another installation must audit for itself
            found = self("audit", self.folder(result), "--json").json
            return found["result"], found["verdict"]
        found = audit(store.read(self.folder(result)))
        return found.result, found.verdict


def lacking(reason):
    """Skip on a developer's machine. In CI, which installs everything, a missing tool is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(program):
    return shutil.which(program) or lacking(f"{program} is not installed")


def need_linux(reason):
    if sys.platform != "linux":
        pytest.skip(reason)


def wait_for(condition, seconds=60, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(pause)
    return found


def living(mark):
    """Return the processes that have this value in the variable MARK."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (process.environ().get(MARK) == mark)
    return found


@contextmanager
def address_space(limit):
    """Children then fail to allocate, where they would otherwise fill the machine."""
    need_linux("only Linux enforces a limit on the address space")
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
