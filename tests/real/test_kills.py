"""Fifty signals at seeded moments. A phase is the time between two files of an undisturbed run."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from harness import load_recipe
from harness.records import store
from harness.verdicts.audit import audit
from tests.support import project
from tests.support.command import COMMAND, MARK, Harness, living, need, wait_for

pytestmark = pytest.mark.long

SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]


@dataclass
class Phase:
    folder: Path
    args: list
    first: str
    following: str = "never written"
    """The phase also ends with the command."""
    removed: str | None = None
    """The part of the cache that must be made again each time."""
    env_when_cut: dict = field(default_factory=dict)

    def start(self, env):
        if self.removed:
            shutil.rmtree(self.folder / "cache" / self.removed, ignore_errors=True)
        earlier = set(self.folder.glob("logs/*"))
        command = subprocess.Popen(
            [*COMMAND, *map(str, self.args)],
            env=os.environ | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        (run,) = wait_for(lambda: set(self.folder.glob("logs/*")) - earlier, pause=0.001)
        wait_for(lambda: (run / self.first).exists() or command.poll() is not None, pause=0.0005, seconds=600)
        assert (run / self.first).exists()
        return command, run

    def undisturbed(self):
        command, run = self.start({})
        started = time.monotonic()
        wait_for(lambda: (run / self.following).exists() or command.poll() is not None, pause=0.001, seconds=3600)
        seconds, screen = time.monotonic() - started, command.communicate()[0].decode()
        assert command.returncode == 0, screen
        return seconds, store.load_record(run)

    def cut(self, delay, number):
        """Return the run's folder, or None if the run was over before the signal."""
        mark = uuid.uuid4().hex
        command, run = self.start({MARK: mark, **self.env_when_cut})
        time.sleep(delay)
        command.send_signal(number)
        screen = command.communicate(timeout=60)[0].decode()
        wait_for(lambda: not living(mark), seconds=10)
        assert "Traceback" not in screen, screen
        record = store.load_record(run)
        if record.verdict == "pass":
            return None
        assert record.verdict == "inconclusive", screen
        assert (command.returncode, record.exit_code) in [(-signal.SIGKILL, None), (130, None), (130, 130)]
        return run


def kill(phase, times, same):
    """`same` takes from a record what must be as it is after an undisturbed run."""
    phase.undisturbed()  # warms the compiler's and the hub's caches
    seconds, reference = phase.undisturbed()
    moments, finished = random.Random(phase.first), {}
    for number in itertools.islice(itertools.cycle(SIGNALS), times):
        assert any(phase.cut(moments.uniform(0, seconds), number) for _ in range(20))
        result = Harness(phase.folder)(*phase.args, "--json", code=0)
        assert same(store.load_record(phase.folder / "logs" / result.json["id"])) == same(reference)
        assert {path: path.read_bytes() for path in finished} == finished
        records = {path: path.read_bytes() for path in phase.folder.glob("logs/*/record.json")}
        finished = {path: raw for path, raw in records.items() if json.loads(raw)["finished"]}
    assert {audit(store.read(path)).result for path in finished} == {"sound"}


@pytest.fixture
def own_cache(tmp_path, monkeypatch, cpu_build):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMA_HARNESS_CACHE", str(tmp_path / "cache"))


def test_during_the_fetch(source_tree, tmp_path):
    """llama.cpp's files, with a commit on top that builds in a second."""
    clone = tmp_path / "clone"
    project.git(tmp_path, "clone", "--quiet", source_tree, clone)
    for name, text in project.FILES.items():
        (clone / name).write_text(text)
    project.git(clone, "add", "--all", "--force")
    project.git(clone, "commit", "--quiet", "--message", "Build little")
    args = ["build", "cpu", "--source", clone, "--pin", project.git(clone, "rev-parse", "HEAD")]
    kill(Phase(tmp_path, args, "source.log", "configure.log", removed="."), 10, lambda record: record.build.files)


def test_during_the_build(source_tree, tmp_path):
    """The run that is cut really compiles. The next one may use the compiler's cache."""
    need("ccache")
    args = ["verify", "--source", source_tree]
    phase = Phase(tmp_path, args, "configure.log", "help.log", removed="builds", env_when_cut={"CCACHE_DISABLE": "1"})
    kill(phase, 9, lambda record: (record.build.reused, record.build.files))


def test_during_the_conversion(source_tree, cpu_build, tmp_path):
    model = load_recipe("smollm2").model
    args = ["verify", "--model", f"hf:{model.hf}@{model.revision}", "--set", "model.quantize=Q8_0"]
    args += ["--source", source_tree, "--bin-dir", cpu_build]
    kill(Phase(tmp_path, args, "convert.log", "help.log", removed="derived"), 7, lambda record: record.model.sha256)


def test_during_the_run_and_the_servers_checks(cpu_build, tmp_path):
    args = ["verify", "--bin-dir", cpu_build, "--set", "server={}"]
    kill(Phase(tmp_path, args, "help.log"), 15, lambda record: [(each.name, each.status) for each in record.checks])


def test_while_the_record_is_written(cpu_build, tmp_path):
    kill(Phase(tmp_path, ["verify", "--bin-dir", cpu_build], "run.observed.json"), 9, lambda record: record.run.reply)
