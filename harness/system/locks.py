"""Lock files, and the host's locks: nothing else runs during a measurement, and a GPU serves one cell at a time."""

import fcntl
import glob
import os
import pwd
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import takewhile
from pathlib import Path

from harness.system.host import ask
from harness.system.progress import Progress

# Not under TMPDIR or the cache, which differ between the users and jobs of one host.
_PATH = "/tmp/llama-harness.lock"
# Within a Slurm job, each job's first GPU is number 0.
_CHOOSING_GPUS = ("SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_MOST_NAMED = 3
_NOTE_BYTES = 200


def reserve_host(progress: Progress) -> AbstractContextManager[None]:
    return _holding(fcntl.LOCK_EX, "Waiting for other builds and measurements on this host", progress)


def share_host(progress: Progress) -> AbstractContextManager[None]:
    """Hold off measurements during work that would disturb them. Do not nest this with `reserve_host`."""
    return _holding(fcntl.LOCK_SH, "Waiting for a measurement on this host", progress)


@contextmanager
def gpu_turn(env: Mapping[str, str], progress: Progress) -> Iterator[None]:
    """Lock the GPUs that `env` names, or all GPUs if it names none."""
    names = re.findall(r"[\w-]{1,60}", next(filter(None, map(env.get, _CHOOSING_GPUS)), ""))
    title = "Waiting for another cell to leave the GPU"
    with ExitStack() as held:
        held.enter_context(_holding(fcntl.LOCK_SH if names else fcntl.LOCK_EX, title, progress, ".gpus"))
        for name in sorted(set(names)):
            held.enter_context(_holding(fcntl.LOCK_EX, title, progress, f".gpu-{name}"))
        yield


@contextmanager
def _holding(mode: int, title: str, progress: Progress, suffix: str = "") -> Iterator[None]:
    path = (os.environ.get("LLAMA_HARNESS_LOCK") or _PATH) + suffix
    gate = f"{path}.gate"

    def describe() -> str:
        holders, waiters = _holders_of(path), _holders_of(gate)
        return title + (f". Held by {holders}" if holders else "") + (f". Next is {waiters}" if waiters else "")

    with opened_for_locking(path) as lock_file, ExitStack() as held:
        # A measurement that waits keeps the gate, so that builds which start later cannot starve it.
        with opened_for_locking(gate) as gate_file:
            if not try_lock(gate_file, fcntl.LOCK_EX):
                wait_for_lock(gate_file, fcntl.LOCK_EX, describe(), progress)
            if not try_lock(lock_file, mode):
                waiting = describe()
                with _announce(gate):
                    wait_for_lock(lock_file, mode, waiting, progress)
            held.enter_context(_announce(path))
        yield


@contextmanager
def opened_for_locking(path: Path | str) -> Iterator[int]:
    """Open a lock file, creating it if need be.

    NFS gives a shared lock only to a reader of the file, and an exclusive lock only to a writer. So the file, which
    stays empty, is open to all for both.
    """
    # Under /tmp, another user's file can be opened, but not with O_CREAT.
    if not os.path.lexists(path):
        with suppress(FileExistsError):
            made = os.open(path, os.O_CREAT | os.O_EXCL, 0o666)
            with suppress(OSError):  # a file system without permissions
                os.fchmod(made, 0o666)
            os.close(made)
    file = os.open(path, (os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY) | os.O_NONBLOCK)
    try:
        yield file
    finally:
        os.close(file)


def try_lock(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def wait_for_lock(file: int, mode: int, title: str, progress: Progress) -> None:
    if not try_lock(file, mode):
        with progress.step(title):
            fcntl.flock(file, mode)


@contextmanager
def _announce(lock: str) -> Iterator[None]:
    """Name this process as a holder of the lock until the block ends, for the message of a command that waits.

    The note lies beside the lock file, and is locked itself. A note that cannot be written is left out.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            file, name = tempfile.mkstemp(dir=Path(lock).parent, prefix=f"{Path(lock).name}.holder-")
            stack.callback(os.close, file)
            stack.callback(Path(name).unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            os.fchmod(file, 0o444)
            os.write(file, os.fsencode(f"{os.getpid()} {_command()}"))
        yield


def _holders_of(lock: str) -> str:
    """Return the lock's holders, oldest first, or an empty string if none is known."""
    notes = Path(lock).parent.glob(f"{glob.escape(Path(lock).name)}.holder-*")
    holders = [text for _, text in sorted(filter(None, map(_read_note, notes)))]
    more = [f"and {len(holders) - _MOST_NAMED} more"] if len(holders) > _MOST_NAMED else []
    return "; ".join([*holders[:_MOST_NAMED], *more])


def _command() -> str:
    """Return the program, with its subcommand and recipe. Every user can read a note, so flags and URLs stay out."""
    program = Path(sys.argv[0] if sys.argv else "")
    if program.name != "llama-harness" and program.parts[-2:] != ("harness", "__main__.py"):
        return program.name if program.suffix == ".py" else "python"
    return " ".join(["llama-harness", *takewhile(re.compile(r"[\w./][\w./-]*").fullmatch, sys.argv[1:3])])


def _read_note(note: Path) -> tuple[float, str] | None:
    """Return when a live holder took the lock, and its description. A dead holder's note is removed."""
    untrusted = os.O_NONBLOCK | os.O_NOFOLLOW
    with suppress(OSError), open(note, "rb", opener=lambda path, flags: os.open(path, flags | untrusted)) as file:
        text, stat = os.pread(file.fileno(), _NOTE_BYTES, 0).decode(errors="replace"), os.fstat(file.fileno())
        if not (found := re.fullmatch(r"(\d+) (.+)", text)) or not text.isprintable():
            return None
        if not try_lock(file.fileno(), fcntl.LOCK_SH):
            since = f"{datetime.fromtimestamp(stat.st_mtime).astimezone():%Y-%m-%d %H:%M:%S %Z}"
            user = ask(lambda: pwd.getpwuid(stat.st_uid).pw_name, stat.st_uid)
            return stat.st_mtime, f"`{found[2]}` (pid {found[1]}, user {user}) since {since}"
        note.unlink()
    return None
