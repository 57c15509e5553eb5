"""Ask llama-cli what it can do, and have it answer the prompt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.errors import StageError
from harness.observers.gpu_memory import read_driver
from harness.observers.libraries import loaded_files
from harness.parsers.llama_log import read_facts
from harness.programs import reply
from harness.programs.clean_environment import Sandbox
from harness.programs.flags.command_lines import cli_arguments
from harness.programs.flags.help import Flags
from harness.programs.terminal import Session, converse
from harness.schema.observation import DriverReading
from harness.schema.recipe import Recipe
from harness.system import logfile, process

_PROBE_SECONDS = 300  # a first start can compile GPU kernels


@dataclass(frozen=True)
class Examined:
    """The live process, with the model loaded."""

    loaded: dict[str, str] | None = None
    driver: DriverReading | None = None


@dataclass(frozen=True)
class Answer:
    argv: tuple[str, ...]
    session: Session[Examined]
    reply: reply.Reply


def ask_flags(program: Path, box: Sandbox, log: Path, timeout: int) -> Flags:
    done = process.run([program, "--help"], env=box.env, cwd=box.cwd, timeout=timeout, log=log)
    if done.ok:
        return Flags.parse(program.name, done.output)
    if done.stopped:
        raise StageError("timeout", "run", f"{program.name} --help did not end within {timeout} s", f"Read {log.name}.")
    if found := read_facts(logfile.from_file(log)).failure:
        raise StageError(found.class_, "run", found.summary, found.hint, found.evidence)
    raise StageError(
        "runtime-environment",
        "run",
        f"{program.name} does not start (status {done.status}) {done.last_line}".strip(),
        "Check that it was built for this system and this CPU.",
    )


def answer(program: Path, recipe: Recipe, model: Path, flags: Flags, box: Sandbox, log: Path) -> Answer:
    """The screen and the transcript are kept beside `log`."""
    screen, transcript = log.with_suffix(".terminal.txt"), log.with_suffix(".transcript.txt")
    argv = (str(program), *cli_arguments(recipe, model, flags, transcript))

    def examine(pid: int) -> Examined:
        return Examined(driver=read_driver(pid, box.env), loaded=loaded_files(pid, box.env))

    session = converse(argv, flags, box, log=log, screen=screen, timeout=recipe.run.timeout, examine=examine)
    if transcript.exists():
        said = reply.from_transcript(transcript.read_bytes().decode(errors="replace"), recipe.run.prompt)
    elif flags.has_chat_ui:
        said = reply.from_chat_screen(screen.read_bytes().decode(errors="replace"), recipe.run.prompt)
    else:
        said = reply.from_bare_screen(screen.read_bytes().decode(errors="replace"))
    return Answer(argv, session, said)


def list_devices(program: Path, box: Sandbox, log: Path, extra_env: Mapping[str, str]) -> dict[str, str] | None:
    """Descriptions by name, or None if the program will not say."""
    env = {**box.env, **extra_env}
    done = process.run([program, "--list-devices"], env=env, cwd=box.cwd, timeout=_PROBE_SECONDS, log=log)
    _, found, listing = done.output.partition("Available devices:")
    return dict(re.findall(r"^ +(\S+): (.*) \(\d+ MiB, \d+ MiB free\)", listing, re.MULTILINE)) if found else None
