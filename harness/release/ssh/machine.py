"""One host: send it what it lacks, run a command of the harness there, and bring the records back."""

import hashlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from packaging.utils import canonicalize_name

from harness.bundles.wheels import target_for
from harness.commands.bundle import program_parts
from harness.errors import UsageError
from harness.records.fingerprint import remembered_hash
from harness.records.store import RUN_FOLDER
from harness.release.cells import Cell
from harness.release.portable import parts_of
from harness.release.ssh.connection import SOURCE, Connection, HostError
from harness.reports.text import size
from harness.system.progress import Advance, Progress

T = TypeVar("T")

_PAUSES = (1, 3, 9)
_PIECE = 1 << 20


class Ended(NamedTuple):
    printed: str
    said: str
    """The end of its stderr."""


@dataclass
class Machine(Progress):
    """It shows its own steps on one line, and passes notices on."""

    name: str
    connection: Connection
    logs: Path
    shown: Progress
    show: Callable[[str], None]
    stopping: threading.Event = field(default_factory=threading.Event)
    job: str | None = None
    """The job that has been started, and not yet collected."""
    on_record: Callable[[str], None] = field(default=lambda _: None)
    """Is given the id of each run that has arrived."""
    _owner: str = ""
    _run: str = ""
    _program: Mapping[str, Path] = field(default_factory=dict)

    @contextmanager
    def step(self, title: str) -> Iterator[Advance]:
        self.show(title)
        yield lambda done, total: self.show(f"{title}: {10 * (10 * done // max(total, 1))}%")

    def notice(self, text: str) -> None:
        self.shown.notice(f"{self.name}: {text}")

    def connect(self, owner: str, run: str) -> None:
        """Also collect what the owner's earlier runs have left. This run's finished job is kept, to be taken over."""
        self._owner, self._run = owner, f"{owner}-{run}"
        with self.step("Connecting"):
            about = self.connection.ask("about", owner=owner)
        for name, is_done in about["ended"].items():
            if not (is_done and name.startswith(self._run)):
                self._fetch(name)
                self.connection.ask("forget", name=name)
        try:
            target = target_for(about["platform"], about["python"])
        except UsageError:
            summary = f"it is {about['platform']} with Python {about['python']}"
            raise HostError(f"{summary}; hosts.{self.name}.python must be 3.11 or later, on Linux or macOS") from None
        have = {str(canonicalize_name(name)): version for name, version in about["packages"].items()}
        self._program = program_parts(target, have, self)

    def run(self, cells: Sequence[Cell], args: Sequence[str], with_files: bool = True) -> Ended:
        """Run `llama-harness ARGS` beside a matrix of these cells. The same job is never started twice."""
        with parts_of(cells, self, with_files, with_files, may_hold_secrets=True) as parts:
            texts = {
                name: path.read_text(encoding="utf-8") for name, path in parts.items() if name.startswith("recipes/")
            }
            paths = {name: path for name, path in parts.items() if name not in texts}
            program, files = self._send(self._program), self._send(paths)
        names = (cell.recipe.server.api_key_env for cell in cells if cell.recipe.server)
        env = {name: os.environ[name] for name in names if name and name in os.environ}
        job = {"program": _digest(program)[:16], "program_files": program, "files": files, "texts": texts, "args": args}
        self.job = name = f"{self._run}-{_digest(job)[:16]}"
        self._retried(lambda: self.connection.ask("start", name=name, job={**job, "env": env}, source=SOURCE))
        self._retried(lambda: self._follow(name))
        return self._retried(self._collect)

    def cancel(self) -> None:
        """End this owner's jobs, also those of earlier runs."""
        if self._program:
            self.connection.ask("cancel", owner=self._owner)
        if self.job:
            self._collect()

    def _retried(self, attempt: Callable[[], T]) -> T:
        for pause in _PAUSES:
            if self.stopping.is_set():
                raise HostError("interrupted")
            try:
                return attempt()
            except HostError as error:
                if not error.is_unreachable or self.stopping.wait(pause):
                    raise
                self.show("Connecting again")
        return attempt()

    def _follow(self, name: str) -> None:
        for reply, _ in self.connection.replies("follow", name=name):
            self.show(str(reply["line"]))

    def _send(self, parts: Mapping[str, Path]) -> dict[str, str]:
        """Return the hash of each part, once the host has them all."""
        hashes = {name: remembered_hash(path) or "" for name, path in parts.items()}
        if unread := [name for name, digest in hashes.items() if not digest]:
            raise UsageError(f"{parts[unread[0]]} cannot be read", "Check its permissions.")
        paths = {hashes[name]: path for name, path in parts.items()}
        files = {digest: (path.stat().st_size, str(path)) for digest, path in paths.items()}

        def attempt() -> None:
            lacking = self.connection.ask("lacking", files=files, folders=self.connection.host.models)["lacking"]
            if sizes := {digest: files[digest][0] for digest in lacking}:
                self.connection.ask(
                    "put", self._pieces([paths[each] for each in sizes], sum(sizes.values())), sizes=sizes
                )

        self._retried(attempt)
        return hashes

    def _pieces(self, paths: Sequence[Path], total: int) -> Iterator[bytes]:
        with self.step(f"Sending {len(paths)} files, {size(total)}") as advance:
            sent = 0
            for path in paths:
                with path.open("rb") as file:
                    while piece := file.read(_PIECE):
                        advance(sent := sent + len(piece), total)
                        yield piece

    def _collect(self) -> Ended:
        assert self.job
        last = self._fetch(self.job)
        with suppress(HostError):  # the next run removes it
            self.connection.ask("forget", name=self.job)
        self.job = None
        return Ended(str(last["printed"]), str(last["said"]))

    def _fetch(self, name: str) -> dict[str, Any]:
        """A run's folder appears whole, or not at all."""
        self.logs.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=self.logs) as scratch:
            for reply, stream in self.connection.replies("fetch", name=name):
                if "run" in reply:
                    with _place(Path(scratch), reply["run"], reply["file"]).open("wb") as file:
                        left = int(reply["size"])
                        while left > 0 and (piece := stream.read(min(left, _PIECE))):
                            left -= file.write(piece)
            for run in Path(scratch).iterdir():
                if not (self.logs / run.name).exists():
                    run.rename(self.logs / run.name)
                self.on_record(run.name)
        return reply


def _place(folder: Path, run: str, file: str) -> Path:
    if not (RUN_FOLDER.fullmatch(run) and "/" not in run and re.fullmatch(r"(?!\.\.?$)[^/\0]+", file)):
        raise HostError(f"it sent a file with the name {run}/{file}")
    (folder / run).mkdir(exist_ok=True)
    return folder / run / file


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
