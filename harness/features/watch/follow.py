"""Run the user's program under the tracer, and examine each of its processes that loads a model."""

import os
import socket
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.checks.outcome import first_failure
from harness.checks.process import Wanted
from harness.features.watch.checks import NAME, judge_load
from harness.launchers.base import Live
from harness.models.loaded_file import LoadedFile
from harness.observers.live_process import loaded_files, unloaded_backends
from harness.observers.resource_usage import read_driver
from harness.observers.tracer import Call, Tracer, listening, next_call, tracing
from harness.parsers.trace import TracedModel
from harness.records.run_folder import RunFolder
from harness.schema.observation import ExaminedLoad, WatchObservation
from harness.schema.recipe import Expectations
from harness.system import foreground, host, native
from harness.system.progress import Progress

_PATIENCE_SECONDS, _DYING_SECONDS = 0.1, 10.0
_FIRST_SEARCH_SECONDS, _RAREST_SEARCH_SECONDS = 0.2, 5


@dataclass(frozen=True)
class Asked:
    """The command's arguments."""

    argv: tuple[str, ...]
    expect: Expectations
    backend: str | None
    enforce: bool
    stdout_to_stderr: bool


def watch_program(asked: Asked, folder: RunFolder, progress: Progress) -> None:
    """Write watch.trace.jsonl and watch.observed.json."""
    is_refused = sys.platform == "darwin" and native.is_the_systems(asked.argv[0])
    why_off = "macOS preloads nothing into its own programs, such as sh and env: start llama.cpp's directly"
    with (
        tracing(NAME, why_off if is_refused else None) as tracer,
        listening(tracer.folder, _PATIENCE_SECONDS) as listener,
    ):
        if tracer.why_off:
            progress.notice(f"The program cannot be judged, because {tracer.why_off}.")
        watcher = _Watcher(asked, tracer, progress)
        with foreground.start(asked.argv, tracer.environment(_users_environment()), asked.stdout_to_stderr) as program:
            is_enforced = watcher.follow(program, listener)
        tracer.read()
        tracer.store(folder.root)
        seen = WatchObservation(
            command=Path(asked.argv[0]).name.encode(errors="replace").decode(),
            expect=asked.expect,
            backend=asked.backend,
            status=program.child.returncode,
            crash=tracer.first_crash,
            lost=watcher.lost,
            stopped_by="enforce" if is_enforced else "user" if program.was_stopped else None,
            gap=tracer.why_incomplete() or watcher.untraced,
            loads=watcher.hashed_loads(),
        )
    folder.write(NAME, seen)


class _Watcher:
    def __init__(self, asked: Asked, tracer: Tracer, progress: Progress) -> None:
        self._asked, self._tracer, self._progress = asked, tracer, progress
        self._ended = threading.Event()
        self._loads: dict[str, ExaminedLoad] = {}
        self._files: dict[object, LoadedFile] = {}
        self._has_computed: set[str] = set()
        self._callers: set[int] = set()
        self._living: set[int] = set()
        self._daemons: set[int] = set()
        self.untraced: str | None = None
        """Names a process that uses llama.cpp without the tracer."""
        self.lost: str | None = None
        self._oom_kills, self._last_oom_kill = host.oom_kills(), -_DYING_SECONDS

    def follow(self, program: foreground.Program, listener: socket.socket) -> bool:
        """Answer the tracer until the program has ended. Return whether --enforce ended it."""
        started = searched = time.monotonic()
        while program.is_running():
            loads = len(self._loads)
            with next_call(listener) as call:
                if call and call.pid not in self._callers and program.is_orphan(call.pid):
                    self._daemons.add(call.pid)
                if call and self._breaks_expectation(self._examine(call)):
                    program.kill()
                    self._progress.notice("--enforce stopped the program.")
                    return True
            if len(self._loads) > loads:
                program.note_new_work()
            self._note_the_vanished(program)
            # The search reads every process of the host, so it becomes rarer.
            now = time.monotonic()
            if now - searched > min(max(_FIRST_SEARCH_SECONDS, (now - started) / 10), _RAREST_SEARCH_SECONDS):
                searched = now
                self._search_untraced(program.descendants())
                self._warn_of_a_gap()
                if program.rest:
                    self._progress.notice("The program has ended. Waiting for the processes that it left running.")
        self._note_the_vanished(program)
        return False

    def _note_the_vanished(self, program: foreground.Program) -> None:
        """A worker's parent keeps its status to itself, and a pool may stop its own workers."""
        if (kills := host.oom_kills()) > self._oom_kills:
            self._oom_kills, self._last_oom_kill = kills, time.monotonic()
        for pid in [each for each in self._living if not foreground.is_alive(each)]:
            self._living.remove(pid)
            if time.monotonic() - self._last_oom_kill < _DYING_SECONDS:
                self.lost = "a process that had loaded a model vanished as the system killed one for lack of memory"
        for pid in self._callers & program.orphans.keys():
            status = program.orphans[pid]
            if status and (0 < status < 128 or pid in self._daemons) and not program.was_stopped:
                self.lost = f"a process that had loaded a model outlived its parent, and ended with status {status}"

    def _examine(self, call: Call) -> list[TracedModel]:
        """Examine the caller if it has a new model, or has begun to compute. Return the models of its last graph."""
        self._callers.add(call.pid)
        self._living.add(call.pid)
        trace = self._tracer.read()
        if (model := trace.loads.get(call.load)) is None or model.is_adapter:
            return []
        env = _environment_of(call.pid)
        if model.id not in self._loads:
            loaded = loaded_files(Live(call.pid), env)
            self._loads[model.id] = ExaminedLoad(loaded=loaded, unloaded_backends=unloaded_backends(loaded or {}))
            if (key := (model.path, model.files)) not in self._files:
                self._files[key] = LoadedFile(model.path, model.files, self._ended)
        if model.id not in self._has_computed:
            self._loads[model.id] = self._loads[model.id].model_copy(update={"driver": read_driver(call.pid, env)})
        if not model.graphs:
            return []
        self._has_computed.add(model.id)
        return [trace.loads[each] for each in model.graphs[-1].facts.models if each in self._loads]

    def _breaks_expectation(self, models: Iterable[TracedModel]) -> bool:
        wanted = Wanted("watched", self._asked.expect, self._asked.backend)
        judged = (judge_load(model, self._loads[model.id], wanted) for model in models)
        return self._asked.enforce and any(map(first_failure, judged))

    def _search_untraced(self, processes: Iterable[psutil.Process]) -> None:
        for each in () if self.untraced else processes:
            with suppress(psutil.Error):
                if each.pid not in self._callers and (why := self._tracer.why_unreachable(each)):
                    name = each.name().encode(errors="replace").decode()
                    self.untraced = f"{name} uses llama.cpp without the tracer, as {why}"

    def _warn_of_a_gap(self) -> None:
        """A server may run for days, and --enforce cannot stop what it does not see."""
        if gap := self.untraced or self._tracer.read().unusable:
            self._progress.notice(f"This run cannot pass: {gap}.")

    def hashed_loads(self) -> dict[str, ExaminedLoad]:
        self._ended.set()
        for file in self._files.values():
            if not file.wait(1):
                with self._progress.step(f"Hashing {file.name}"):
                    file.wait(None)
        models = self._tracer.read().loads
        found = {load: self._files[models[load].path, models[load].files] for load in self._loads}
        return {
            load: examined.model_copy(update={"identity": found[load].identity, "error": found[load].error})
            for load, examined in self._loads.items()
        }


def _users_environment() -> dict[str, str]:
    """Python sets LC_CTYPE for itself in the C locale, which would change how the program reads text."""
    given = {name: value for name, value in _environment_of(os.getpid()).items() if name == "LC_CTYPE"}
    return {name: value for name, value in os.environ.items() if name != "LC_CTYPE"} | given


def _environment_of(pid: int) -> dict[str, str]:
    with suppress(psutil.Error):
        return psutil.Process(pid).environ()
    return dict(os.environ)
