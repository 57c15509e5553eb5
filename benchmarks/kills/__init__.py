"""Signals at seeded random moments, in every command that writes. Stand-ins take the place of llama.cpp."""

import glob
import json
import os
import random
import shutil
import signal
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.common import COMMAND, report, timed
from benchmarks.kills.cases import cases, prepare, write_model
from harness.records import store
from harness.verdicts.audit import audit
from tests.support.command import MARK, Harness, living
from tests.support.stand_ins import StandIns

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT)
_LAST_SECONDS = 1
IN_A_ROW = 3
"""So many signals meet what the ones before have left. Then the command runs to its end."""


def kills(folder):
    stand_ins = StandIns(folder / "stand-ins").build()
    with stand_ins.server(write_model(folder), folder / "server.log") as server, ProcessPoolExecutor() as pool:
        chosen = cases(folder, stand_ins, server)
        found = list(pool.map(kill, chosen, [folder / case.name for case in chosen]))
    count, faults = sum(case.kills for case in chosen), sum(map(len, found))
    yield report(f"{count} kills", f"{faults} faults", "1,000, and no fault", count >= 1000 and not faults)


def kill(case, folder):
    """Return the faults that the case's kills leave."""
    trial, moments, faults, sent = Trial(case, folder), random.Random(case.name), [], 0
    while sent < case.kills:
        trial.reset()
        for _ in range(min(IN_A_ROW, case.kills - sent)):
            number, delay = SIGNALS[sent % len(SIGNALS)], moments.uniform(0, trial.seconds)
            if (left := trial.cut(delay, number)) is None:
                break
            faults += [f"{number.name} after {delay:.3f} s: {each}" for each in left]
            sent += 1
        faults += [f"the run after kill {sent}: {each}" for each in trial.finish()]
    print(f"        {case.name}: {sent} kills", *faults, sep="\n          ", flush=True)
    return faults


class Trial:
    """One command in a folder of its own, and what an undisturbed run of it gives."""

    def __init__(self, case, folder):
        self.case, self.folder, self.saved = case, folder / "work", folder / "saved"
        own = {"LLAMA_HARNESS_CACHE": self.folder / "cache", "LLAMA_HARNESS_LOCK": folder / "lock", MARK: folder}
        self.env = os.environ | {name: str(path) for name, path in own.items()}
        self.folder.mkdir(parents=True)
        prepare(case, self.folder, self.env)
        shutil.copytree(self.folder, self.saved, symlinks=True)
        for _ in range(2):  # the first run warms the compiler's cache
            self.reset()
            self.check_the_cache()
            self.seconds, (status, screen) = timed(self.run)
            assert status == case.status, screen
        assert not list(self.faults_in_records())
        self.result, self.outputs = self.read_result(), self.read_outputs()
        if case.replaces:  # each kill then meets an earlier output, which must not be lost
            for path in (each for pattern in case.outputs for each in self.folder.glob(pattern)):
                shutil.copy(path, self.saved / path.relative_to(self.folder))
        assert len(self.outputs) == len(case.outputs), f"{case.name} did not write all of {case.outputs}"

    def reset(self):
        shutil.rmtree(self.folder)
        shutil.copytree(self.saved, self.folder, symlinks=True)
        self.finished = {}
        assert not list(self.faults_in_records())

    def start(self):
        args = [each for arg in map(str, self.case.args) for each in glob.glob(arg, root_dir=self.folder) or [arg]]  # noqa: PTH207
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*COMMAND, *args], cwd=self.folder, env=self.env, preexec_fn=_heed_sigint, **streams)

    def run(self):
        command = self.start()
        screen = command.communicate(timeout=600)[0]
        return command.returncode, screen

    def check_the_cache(self):
        if self.case.user_of_the_cache:
            Harness(self.folder)(*self.case.user_of_the_cache, env=self.env, code=0)

    def cut(self, delay, number):
        """Return the faults after one signal, or None if the command was over before it."""
        command = self.start()
        time.sleep(delay)
        was_running = command.poll() is None
        command.send_signal(number)
        seconds, (screen, _) = timed(command.communicate, timeout=120)
        if not was_running:
            return None
        faults = [*self.faults(screen)]
        # A command that was about to end may do so as usual. Python exits 1 for a Ctrl-C early in its start.
        was_ending = command.returncode == self.case.status and seconds < _LAST_SECONDS
        if not (command.returncode in (-number, *self.case.stopped) or was_ending or "KeyboardInterrupt" in screen):
            faults.append(f"it exits {command.returncode} after {seconds:.1f} s: {screen[-400:]}")
        return faults

    def finish(self):
        """Return the faults of a run that meets what the kills have left."""
        for pattern in () if self.case.replaces else self.case.outputs:
            for path in self.folder.glob(pattern):
                path.unlink()
        self.check_the_cache()
        status, screen = self.run()
        faults = [*self.faults(screen)]
        if status != self.case.status:
            return [*faults, f"it exits {status}: {screen[-400:]}"]
        same = (self.read_result(), self.read_outputs()) == (self.result, self.outputs)
        return faults if same else [*faults, f"its result is not that of an undisturbed run: {self.read_result()}"]

    def faults(self, screen):
        if "in _run_command" in screen:  # Python itself prints a traceback for a Ctrl-C during its start
            yield f"a traceback: {screen[-1500:]}"
        deadline = time.monotonic() + 10
        while (alive := living(self.env[MARK])) and time.monotonic() < deadline:
            time.sleep(0.02)
        yield from (f"{each} was left running" for each in alive)
        yield from self.faults_in_records()
        now = self.read_outputs()
        for name in self.outputs if self.case.replaces else now:
            if now.get(name) != self.outputs[name]:
                yield f"{name} is lost or cut short"

    def faults_in_records(self):
        now = {path: path.read_bytes() for path in self.folder.glob("*/*/record.json")}
        yield from (f"{path} was lost or changed" for path, raw in self.finished.items() if now.get(path) != raw)
        for path in now.keys() - self.finished.keys():
            stored = store.read(path)
            if stored.record.finished:
                self.finished[path] = now[path]
                yield from (f"{path}: {problem}" for problem in audit(stored).problems)
            elif stored.record.verdict != "inconclusive":
                yield f"{path} is unfinished, and says {stored.record.verdict}"

    def read_outputs(self):
        found = {}
        for pattern, read in self.case.outputs.items():
            for path in self.folder.glob(pattern):
                try:
                    found[pattern] = read(path)
                except Exception as error:
                    found[pattern] = error
        return found

    def read_result(self):
        """What the records with a verdict and the cache's builds hold, without times and ids."""
        records = [json.loads(raw) for raw in self.finished.values()]
        builds = sorted(path.name for path in self.folder.glob("cache/builds/[!.]*") if path.is_dir())
        return builds, sorted({_essence(each) for each in records if each["verdict"] != "inconclusive"})


def _essence(record):
    parts = [("build", "files"), ("model", "sha256"), ("run", "reply"), ("bisection", "first_bad")]
    checks = [(each["name"], each["status"]) for each in record["checks"]]
    return json.dumps([record["kind"], checks, *((record[part] or {}).get(key) for part, key in parts)])


def _heed_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell starts a background job with it ignored
