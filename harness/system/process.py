"""Every child process starts here, in a session of its own, and ends with its whole tree."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING

import psutil

from harness.redaction import Secrets
from harness.system import files

if TYPE_CHECKING:
    import pexpect

MAX_OUTPUT_BYTES = 256 << 20
_KEPT_BYTES = 4 << 20
_POLL_SECONDS = 0.25
_CANNOT_START = 127

Argv = Sequence[str | Path]
Watch = Callable[[str], None]


@dataclass(frozen=True)
class Finished:
    status: int
    """The exit status, or minus the signal that ended the child."""
    output: str
    """The end of stdout and stderr together."""
    stopped: bool = False
    """The child ran out of time, or printed without end."""

    @property
    def ok(self) -> bool:
        return self.status == 0 and not self.stopped

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2]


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
    """Run a child to its end. Output is appended to `log`; `watch` sees its latest part now and then."""
    words = [str(word) for word in argv]
    with log.open("a+b", buffering=0) if log else tempfile.TemporaryFile(buffering=0) as file:
        # Logs are scrubbed when an attempt ends, which a killed one never does.
        file.write(os.fsencode(f"$ {shlex.join(map(Secrets.among([], words).hide, words))}\n"))
        start = file.tell()
        guardian = _guardian()
        try:
            child = subprocess.Popen(
                words,
                env=env,
                cwd=cwd,
                stdin=stdin or subprocess.DEVNULL,
                stdout=file,
                stderr=stderr or file,
                start_new_session=True,
            )
        except OSError as error:
            file.write(os.fsencode(f"{words[0]}: cannot start: {error.strerror}\n"))
            return Finished(_CANNOT_START, _tail(file, start, _KEPT_BYTES))
        try:
            _tell(guardian, f"+{child.pid}")
            started(child.pid)
            ended = _wait(child, file, start, time.monotonic() + timeout, watch)
        finally:
            if child.poll() != 0:
                end_tree(child.pid)
            release(child.pid)
        done = Finished(child.wait(), _tail(file, start, _KEPT_BYTES), stopped=not ended)
        _check_room(done, file, cwd)
        return done


def _check_room(done: Finished, log: IO[bytes], cwd: Path | None) -> None:
    """Raise if a full disk may have cut the log or failed the child. Neither says anything about llama.cpp."""
    end = log.seek(0, os.SEEK_END)
    log.write(b"\n")
    log.truncate(end)
    if not done.ok and cwd:
        files.raise_if_full(cwd, done.output)


def _wait(child: subprocess.Popen[bytes], file: IO[bytes], start: int, deadline: float, watch: Watch | None) -> bool:
    started = time.monotonic()
    while (now := time.monotonic()) < deadline and os.fstat(file.fileno()).st_size - start < MAX_OUTPUT_BYTES:
        with suppress(subprocess.TimeoutExpired):
            # `wait` naps ever longer, which would double the time of a short child.
            child.wait(_POLL_SECONDS if now - started > _POLL_SECONDS else 0.003)
            return True
        if watch:
            watch(_tail(file, start, 8192))
    return False


def _tail(file: IO[bytes], start: int, limit: int) -> str:
    # pread leaves alone the file offset, which the child shares.
    offset = max(start, os.fstat(file.fileno()).st_size - limit)
    return os.pread(file.fileno(), limit, offset).decode(errors="replace")


def launch(argv: Argv, *, env: Mapping[str, str], cwd: Path, log: Path) -> subprocess.Popen[bytes]:
    """Start a child that runs beside us. The caller ends it with `end_tree` or leaves it, and then calls `release`."""
    with log.open("ab") as file:
        words, guardian = [str(word) for word in argv], _guardian()
        child = subprocess.Popen(
            words, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
        )
    _tell(guardian, f"+{child.pid}")
    return child


@contextmanager
def on_terminal(
    argv: Argv, *, env: Mapping[str, str], cwd: Path, log: Path, logged_fds: Sequence[int]
) -> Iterator["pexpect.spawn[bytes]"]:
    """Start a child on a terminal of its own, with `logged_fds` going to `log` instead."""
    import pexpect

    def redirect() -> None:
        fd = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for target in logged_fds:
            os.dup2(fd, target)

    program, *args = (str(word) for word in argv)
    guardian = _guardian()
    child: pexpect.spawn[bytes] = pexpect.spawn(
        program, args, env=dict(env), cwd=str(cwd), echo=False, preexec_fn=redirect
    )
    _tell(guardian, f"+{child.pid}")
    child.delaybeforesend = None
    child.ptyproc.delayafterclose = 0  # type: ignore[attr-defined]
    try:
        yield child
    finally:
        assert child.pid is not None
        end_tree(child.pid)
        release(child.pid)
        child.close()


@cache
def _guardian() -> int:
    """The pipe to the process that ends our children if we are killed."""
    reading, writing = os.pipe()
    script = Path(__file__).with_name("guardian.py")
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    argv = [sys.executable, "-I", "-S", str(script), str(script.parents[2])]
    os.posix_spawn(argv[0], argv, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, reading, 0), *quiet], setpgroup=0)
    os.close(reading)
    return writing


def _tell(guardian: int, line: str) -> None:
    with suppress(BrokenPipeError):
        os.write(guardian, f"{line}\n".encode())


def release(leader: int) -> None:
    """The child has ended, or is meant to outlive us."""
    _tell(_guardian(), f"-{leader}")


def end_tree(leader: int) -> None:
    """Kill a session leader, its session and their descendants, and wait until they are gone."""
    # Ninja gives each compiler a process group of its own, so killing one group would not do.
    deadline = time.monotonic() + 10
    while (members := _tree(leader)) and time.monotonic() < deadline:
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        time.sleep(0.01)


def _tree(leader: int) -> set[psutil.Process]:
    members = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader and (member := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                members |= {member, *member.children(recursive=True)}
    return members
