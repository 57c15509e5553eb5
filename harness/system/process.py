"""Start child processes. Each gets a session of its own, and ends together with all that it started."""

import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import psutil

from harness.redaction import Secrets
from harness.system import files, interrupts
from harness.system.process_tree import MARK, Tree

if TYPE_CHECKING:
    import pexpect

MAX_OUTPUT_BYTES = 256 << 20
_KEPT_BYTES = 4 << 20
_POLL_SECONDS = 0.25
_CANNOT_START = 127
_STATUS_LOST = 255
# A job is meant to outlive the command that submits it. It inherits that command's environment, and may run here.
_SUBMITTERS = ("sbatch",)

Argv = Sequence[str | Path]
Watch = Callable[[str], None]
_Started = TypeVar("_Started", "_Child", "pexpect.spawn[bytes]")

_trees: dict[int, Tree] = {}
"""The children that have not been released, by pid."""
_TREES_LOCK = threading.RLock()


@dataclass(frozen=True)
class Finished:
    """How a child ended."""

    status: int
    """The exit status, or minus the signal that ended the child."""
    output: str
    """The end of stdout and stderr together."""
    stopped: bool = False
    """The child ran out of time, or printed without end."""
    errno: int | None = None
    """Why the child could not be started. `None` if it was started."""

    @property
    def ok(self) -> bool:
        return self.status == 0 and not self.stopped

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2]


class _Child(subprocess.Popen[bytes]):
    """A `Popen` that does not report success when other code in this process has collected the child's status."""

    def poll(self) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self.returncode = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:
                self.returncode = _STATUS_LOST
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        started = time.monotonic()
        while (status := self.poll()) is None:
            waited = time.monotonic() - started
            if timeout is not None and waited >= timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.0005 + min(waited / 10, 0.05))
        return status


def run(
    argv: Argv,
    *,
    timeout: float,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    log: Path | None = None,
    watch: Watch | None = None,
    stdin: IO[bytes] | None = None,
    stderr: IO[bytes] | None = None,
    started: Callable[[int], None] = lambda pid: None,
) -> Finished:
    """Run a child to its end. Its output is appended to `log`, and `watch` is given the latest part now and then."""
    words = [str(word) for word in argv]
    interrupts.start_guardian()
    with log.open("a+b", buffering=0) if log else tempfile.TemporaryFile(buffering=0) as file:
        file.write(os.fsencode(f"$ {shlex.join(Secrets(()).hide_in_command(words))}\n"))
        start = file.tell()
        try:
            child = _start_child(words, env, stdin, cwd=cwd, stdout=file, stderr=stderr or file)
        except OSError as error:
            file.write(os.fsencode(f"{words[0]}: cannot start: {error.strerror}\n"))
            return Finished(_CANNOT_START, _tail(file, start, _KEPT_BYTES), errno=error.errno)
        try:
            started(child.pid)
            ended = _wait(child, file, start, time.monotonic() + timeout, watch)
        finally:
            if child.poll() != 0 or Path(words[0]).name not in _SUBMITTERS:
                end_tree(child.pid)
            status = child.wait()
            release(child.pid)
        done = Finished(status, _tail(file, start, _KEPT_BYTES), stopped=not ended)
        _check_room(done, file, cwd)
        return done


def _check_room(done: Finished, log: IO[bytes], cwd: Path | None) -> None:
    """Raise if a full disk may have cut the log or failed the child. Neither says anything about llama.cpp."""
    end = log.seek(0, os.SEEK_END)
    log.write(b"\n")
    log.truncate(end)
    if not done.ok and cwd:
        files.raise_if_full(cwd, done.output)


def _wait(child: _Child, file: IO[bytes], start: int, deadline: float, watch: Watch | None) -> bool:
    """Wait for the child. Return False if it reaches the deadline or the limit on its output first."""
    while time.monotonic() < deadline and os.fstat(file.fileno()).st_size - start < MAX_OUTPUT_BYTES:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_SECONDS)
            return True
        if watch:
            watch(_tail(file, start, 8192))
    return False


def _tail(file: IO[bytes], start: int, limit: int) -> str:
    # pread does not move the file offset, which the child shares.
    offset = max(start, os.fstat(file.fileno()).st_size - limit)
    return os.pread(file.fileno(), limit, offset).decode(errors="replace")


def launch(argv: Argv, *, env: Mapping[str, str], cwd: Path, log: IO[bytes]) -> subprocess.Popen[bytes]:
    """Start a child without waiting for it. The caller ends it with `end_tree` or leaves it, then calls `release`."""
    interrupts.start_guardian()
    return _start_child([str(word) for word in argv], env, cwd=cwd, stdout=log, stderr=log)


def in_foreground(argv: Sequence[str], env: Mapping[str, str], stdout_to_stderr: bool) -> subprocess.Popen[bytes]:
    """Like `launch`, but the child has the harness's own process group, and each descriptor that the harness got."""
    stdout = 2 if stdout_to_stderr else None
    return _start_tree(lambda marked: _Child(argv, env=marked, stdout=stdout, close_fds=False), env)


@contextmanager
def on_terminal(
    argv: Argv, *, env: Mapping[str, str], cwd: Path, log: Path, logged_fds: Sequence[int]
) -> Iterator["pexpect.spawn[bytes]"]:
    """Start a child on a terminal of its own. The descriptors in `logged_fds` go to `log` instead."""
    import pexpect

    def redirect() -> None:
        fd = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for target in logged_fds:
            os.dup2(fd, target)

    def spawn(marked: dict[str, str]) -> "pexpect.spawn[bytes]":
        return pexpect.spawn(program, args, env=marked, cwd=str(cwd), echo=False, preexec_fn=redirect)

    program, *args = (str(word) for word in argv)
    interrupts.start_guardian()
    child = _start_tree(spawn, env)
    assert child.pid is not None
    child.delaybeforesend = None
    child.ptyproc.delayafterclose = 0  # type: ignore[attr-defined]
    try:
        yield child
    finally:
        end_tree(child.pid)
        try:
            child.close()
        finally:
            release(child.pid)


def _start_child(argv: Argv, env: Mapping[str, str] | None, stdin: IO[bytes] | None = None, **options: Any) -> _Child:
    start = partial(_Child, argv, stdin=stdin or subprocess.DEVNULL, start_new_session=True, **options)
    return _start_tree(lambda marked: start(env=marked), os.environ if env is None else env)


def _start_tree(spawn: Callable[[dict[str, str]], _Started], env: Mapping[str, str]) -> _Started:
    """Start a child with a mark in its environment, and have the guardian kill its tree if the harness is killed."""
    mark, older = uuid.uuid4().hex, frozenset(psutil.pids())
    # A signal can come when the child exists and its pid is not yet known. Until then, the mark alone finds it.
    interrupts.add_cleanup(mark, {"leader": None, "mark": mark})
    with _TREES_LOCK:
        _keep_exit_statuses(True)
        try:
            child = spawn({**env, MARK: mark})
            assert child.pid is not None
            _trees[child.pid] = Tree(child.pid, mark, older)
            interrupts.add_cleanup(str(child.pid), {"leader": child.pid, "mark": mark})
        except KeyboardInterrupt:
            Tree(None, mark, older).kill()
            raise
        finally:
            _keep_exit_statuses(bool(_trees))
            interrupts.remove_cleanup(mark)
    return child


def _keep_exit_statuses(keep: bool) -> None:
    """Suspend or restore a caller's choice to ignore SIGCHLD, under which the system discards exit statuses."""
    if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:
        import ctypes

        # Python's own function works only in the main thread, and would forget the caller's choice.
        ctypes.CDLL(None).signal(int(signal.SIGCHLD), ctypes.c_void_p(signal.SIG_DFL if keep else signal.SIG_IGN))


def release(leader: int) -> None:
    """Stop looking after a child that has ended, or that is meant to outlive the harness."""
    interrupts.remove_cleanup(str(leader))
    with _TREES_LOCK:
        _trees.pop(leader, None)
        _keep_exit_statuses(bool(_trees))


@contextmanager
def stopped_afterwards(pid: int) -> Iterator[None]:
    """Look after a child that was released: it is ended with this block, or with this process."""
    child = psutil.Process(pid)
    interrupts.add_cleanup(key := f"released-{pid}", {"command": ["sh", "-c", f"kill {pid}"]})
    try:
        yield
    finally:
        with suppress(psutil.Error):
            tree = [child, *child.children(recursive=True)]
            child.terminate()
            for each in psutil.wait_procs(tree, timeout=10)[1]:
                each.kill()
        interrupts.remove_cleanup(key)


def members_of(leader: int) -> set[psutil.Process]:
    """Return what still runs of a child and everything that it started."""
    return _trees[leader].members()


def end_tree(leader: int) -> None:
    """Kill a child and everything that it started, and wait until they are gone."""
    _trees.get(leader, Tree(leader)).kill()
