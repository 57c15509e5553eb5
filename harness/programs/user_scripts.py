"""The user's own programs: a client that asks the server, and a command that scores a reply."""

import errno
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryFile

from harness.errors import PrerequisiteError, StageError
from harness.recipe.held_out import Example
from harness.schema.server import Message
from harness.schema.settings import ServerSettings
from harness.system import files, process

_TRACEBACK = re.compile(r'^ +File ".*", line \d+', re.MULTILINE)


class ClientError(Exception):
    """The client gave no reply."""


def runnable(words: Sequence[str], key: str, beside: Path | None = None) -> tuple[str, ...]:
    """Return the command line for the recipe's `key`, or raise if its program or script is missing.

    A lone Python script is run with uv. A file that is not beside the recipe is looked for in the folder `beside`.
    """
    words = ("uv", "run", *words) if words[0].endswith(".py") else words
    found = [str(beside / word) if beside and "." in word and os.path.isfile(beside / word) else word for word in words]  # noqa: PTH113
    if not shutil.which(found[0]):
        raise PrerequisiteError(f"{key} needs {found[0]}, which was not found", f"Install it, or change {key}.")
    for word in found:
        if word.endswith(".py") and not Path(word).is_absolute():
            hint = f"Check {key}."
            raise PrerequisiteError(f"{key} names {word}, which is beside neither the recipe nor the weights", hint)
    return tuple(found)


def check_commands(settings: ServerSettings, beside: Path | None) -> None:
    """Raise if the client or the scoring command is missing. Call it before the build, which takes long."""
    if settings.client:
        runnable(settings.client, "server.client", beside)
    if settings.held_out and settings.held_out.command:
        runnable(settings.held_out.command, "server.held_out.command")


def scripts_of(argv: Sequence[str]) -> dict[str, str]:
    """Return the SHA-256 of each file that a command line names."""
    return {word: files.sha256(Path(word)) for word in argv if word.startswith("/") and os.path.isfile(word)}  # noqa: PTH113


@dataclass(frozen=True)
class Program:
    """A client or a scoring command, ready to run."""

    argv: tuple[str, ...]
    env: Mapping[str, str]
    cwd: Path
    timeout: int
    log: Path

    def ask(self, messages: Sequence[Message]) -> str:
        """Run a client, and return what it prints for a conversation."""
        conversation = json.dumps(messages, ensure_ascii=False).encode()
        with self.log.open("ab", buffering=0) as errors:
            argv = [*self.argv, "--conversation", os.fsdecode(conversation)]
            done = process.run(
                argv, env=self.env, cwd=self.cwd, timeout=self.timeout, log=self.log.with_suffix(".out"), stderr=errors
            )
        if not done.ok:
            if done.errno == errno.E2BIG:
                raise ClientError(f"the row's {len(conversation):,} bytes are too many for an argument of the client")
            how = f"did not end within {self.timeout} s" if done.stopped else f"ended with status {done.status}"
            raise ClientError(f"the client {how}; see {self.log.name}")
        return done.output.strip()

    def accepts(self, example: Example, reply: str) -> bool:
        """Run a scoring command, and return whether it accepts the reply."""
        with TemporaryFile(buffering=0) as stdin:
            stdin.write(json.dumps({**asdict(example), "reply": reply}).encode() + b"\n")
            stdin.seek(0)
            done = process.run(self.argv, env=self.env, cwd=self.cwd, timeout=self.timeout, log=self.log, stdin=stdin)
        # Python ends with 1 after any exception, which is also the status for a wrong reply.
        if done.stopped or done.status not in (0, 1) or (done.status == 1 and _TRACEBACK.search(done.output)):
            summary = f"the scoring command failed on line {example.line}: {done.last_line:.200}"
            hint = f"See {self.log.name}. It must exit 0 for right and 1 for wrong, without a traceback."
            raise StageError("runtime-environment", "server", summary, hint)
        return done.status == 0
