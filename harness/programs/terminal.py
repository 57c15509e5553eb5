"""One conversation with llama-cli on a terminal, and the model's words in it, apart from banner and echoed prompt."""

import os
import re
import select
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pexpect

from harness.launchers.base import Live
from harness.programs.clean_environment import Sandbox
from harness.programs.flags import Flags
from harness.system import process

_WAITING = re.compile(rb"\n> (?:\x1b\[[0-9;]*m)*\Z")
_MAX_SCREEN_BYTES = 16 << 20
_STDOUT, _STDERR = 1, 2
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r|[^\x08\n]\x08")
_THINKING = re.compile(r"\s*(?:\[Start thinking\]|<think>)(.*?)(?:\[End thinking\]|</think>|\Z)", re.DOTALL)
_ECHOED_BYTES = 500


class _StoppedError(Exception):
    """llama-cli passed a limit and must be stopped. The message says which limit."""


def converse(
    argv: process.Argv,
    flags: Flags,
    box: Sandbox,
    log: Path,
    screen: Path,
    timeout: int,
    examine: Callable[[Live], None],
) -> tuple[int | None, str | None]:
    """Run llama-cli until it has replied, examine it, and tell it to exit. Return its status, or why it was stopped.

    The log and the screen are written as they come, so both survive a timeout or Ctrl-C.
    """
    # The chat screen is drawn on /dev/tty, which leaves stdout to the log. Older programs reply on stdout.
    logged = (_STDOUT, _STDERR) if flags.has_chat_ui else (_STDERR,)
    with (
        screen.open("wb", buffering=0) as file,
        box.launch(argv, writes=(log.parent.absolute(),), terminal_log=log, logged_fds=logged) as launch,
        process.on_terminal(
            launch.command.argv, env=launch.command.env, cwd=box.cwd, log=log, logged_fds=launch.command.logged_fds
        ) as child,
    ):
        watcher = _Watcher(child, file, log, timeout)
        try:
            if watcher.read_until(_WAITING):
                assert child.pid is not None
                if live := launch.find(child.pid):
                    examine(live)
                # If the reply only looked like the prompt, the terminal holds this input until llama-cli reads it.
                with suppress(OSError):
                    child.send(b"/exit\n" if flags.has_chat_ui else b"\x04")
                watcher.read_until(None)
            return launch.status(watcher.status()), None
        except _StoppedError as error:
            return None, str(error)


class _Watcher:
    def __init__(self, child: "pexpect.spawn[bytes]", screen: BinaryIO, log: Path, timeout: int) -> None:
        self.child, self.screen, self.log, self.timeout = child, screen, log, timeout
        self.deadline = time.monotonic() + timeout

    def read_until(self, pattern: re.Pattern[bytes] | None) -> bool:
        """Read until the screen ends with `pattern`. Return False if the program ends first."""
        tail = b""
        while not (pattern and pattern.search(tail)):
            self._check_limits()
            data = self._read()
            if data is None:
                return False
            self.screen.write(data)
            tail = (tail + data)[-100:]
        return True

    def _read(self) -> bytes | None:
        """Return new output, or `None` once the terminal has closed. pexpect's read would then wait without limit."""
        if not select.select([self.child.child_fd], [], [], 0.2)[0]:
            return b"" if self.child.isalive() else None
        try:
            return os.read(self.child.child_fd, 65536) or None
        except OSError:
            return None

    def status(self) -> int:
        while self.child.isalive():
            self._check_limits()
            time.sleep(0.005)
        return self.child.exitstatus or -(self.child.signalstatus or 0)

    def _check_limits(self) -> None:
        if time.monotonic() > self.deadline:
            raise _StoppedError(f"did not finish within {self.timeout} s")
        if self.screen.tell() > _MAX_SCREEN_BYTES or self.log.stat().st_size > process.MAX_OUTPUT_BYTES:
            raise _StoppedError("printed without end")


class Reply(NamedTuple):
    text: str = ""
    thinking: str = ""


def from_transcript(transcript: str, prompt: str) -> Reply:
    """The file that --output-file writes."""
    sent = prompt.removesuffix("\n")
    _, found, answer = transcript.partition(f"User:\n{sent}\n\nAssistant:\n")
    return _split(answer) if found else Reply()


def from_chat_screen(screen: str, prompt: str) -> Reply:
    raw = prompt.encode()
    echo = prompt if len(raw) <= _ECHOED_BYTES else f"{raw[:_ECHOED_BYTES].decode(errors='replace')} ... (truncated)"
    _, found, rest = _plain(screen).partition(f"\n> {_plain(echo)}\n")
    return _split(re.sub(r"\n\[ Prompt: [^\n]*\]\s*\Z", "", _before_last_prompt(rest))) if found else Reply()


def from_bare_screen(screen: str) -> Reply:
    """Before the chat screen, and with --no-display-prompt, stdout holds the reply alone."""
    return _split(_before_last_prompt(_plain(screen)))


def _before_last_prompt(text: str) -> str:
    return text.rpartition("\n> ")[0]


def _plain(screen: str) -> str:
    return _CONTROL.sub("", screen)


def _split(answer: str) -> Reply:
    thought = _THINKING.match(answer)
    return Reply(answer[thought.end() :].strip(), thought[1].strip()) if thought else Reply(answer.strip())
