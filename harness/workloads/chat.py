"""The chat workload: llama-cli answers the recipe's prompt, and is examined while it waits for the next."""

from dataclasses import dataclass
from pathlib import Path

from harness.observers.gpu_memory import read_driver
from harness.observers.libraries import loaded_files
from harness.programs import reply
from harness.programs.clean_environment import Sandbox
from harness.programs.flags.command_lines import cli_arguments
from harness.programs.flags.help import Flags
from harness.programs.terminal import Session, converse
from harness.schema.observation import DriverReading
from harness.schema.recipe import Recipe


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


def answer(program: Path, recipe: Recipe, model: Path, flags: Flags, box: Sandbox, log: Path) -> Answer:
    """Run llama-cli once. Its screen and transcript are kept beside `log`."""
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
