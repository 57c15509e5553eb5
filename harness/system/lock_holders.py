"""Who holds a lock, for the message of a command that waits.

Each holder keeps a note beside the lock file, and locks the note. An unlocked note was left by a killed process.
"""

import fcntl
import glob
import os
import pwd
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import takewhile
from pathlib import Path

_MOST_NAMED = 3
_NOTE_BYTES = 200


@contextmanager
def announce(lock: str) -> Iterator[None]:
    """Name this process as a holder of the lock until the block ends. A note that cannot be written is left out."""
    with ExitStack() as stack:
        with suppress(OSError):
            file, name = tempfile.mkstemp(dir=Path(lock).parent, prefix=f"{Path(lock).name}.holder-")
            stack.callback(os.close, file)
            stack.callback(Path(name).unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            os.fchmod(file, 0o444)
            os.write(file, os.fsencode(f"{os.getpid()} {_command()}"))
        yield


def describe(lock: str) -> str:
    """Return the lock's holders, oldest first, or an empty string if none is known."""
    notes = Path(lock).parent.glob(f"{glob.escape(Path(lock).name)}.holder-*")
    holders = [text for _, text in sorted(filter(None, map(_read, notes)))]
    more = [f"and {len(holders) - _MOST_NAMED} more"] if len(holders) > _MOST_NAMED else []
    return "; ".join([*holders[:_MOST_NAMED], *more])


def _command() -> str:
    """Return the program, with its subcommand and recipe. Every user can read a note, so flags and URLs stay out."""
    program = Path(sys.argv[0] if sys.argv else "")
    if program.name != "llama-harness" and program.parts[-2:] != ("harness", "__main__.py"):
        return program.name if program.suffix == ".py" else "python"
    return " ".join(["llama-harness", *takewhile(re.compile(r"[\w./][\w./-]*").fullmatch, sys.argv[1:3])])


def _read(note: Path) -> tuple[float, str] | None:
    """Return when a live holder took the lock, and its description. A dead holder's note is removed."""
    with suppress(OSError), open(note, "rb", buffering=0, opener=_open_untrusted) as file:
        text, stat = os.pread(file.fileno(), _NOTE_BYTES, 0).decode(errors="replace"), os.fstat(file.fileno())
        if not (found := re.fullmatch(r"(\d+) (.+)", text)) or not text.isprintable():
            return None
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            since = f"{datetime.fromtimestamp(stat.st_mtime).astimezone():%Y-%m-%d %H:%M:%S %Z}"
            return stat.st_mtime, f"`{found[2]}` (pid {found[1]}, user {_user(stat.st_uid)}) since {since}"
        note.unlink()
    return None


def _open_untrusted(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
