"""llama-cli, or a program like it, answers the recipe's prompt, and is examined while it waits for the next."""

from collections.abc import Sequence
from pathlib import Path

from harness.programs import reply
from harness.programs.clean_environment import Sandbox
from harness.programs.flags.command_lines import cli_arguments
from harness.programs.flags.help import Flags
from harness.programs.terminal import converse
from harness.schema.recipe import Recipe
from harness.workloads.base import Answer, examiner


def answer(command: Sequence[str], recipe: Recipe, model: Path, flags: Flags, box: Sandbox, log: Path) -> Answer:
    """Run llama-cli once. Its screen and transcript are kept beside `log`."""
    screen, transcript = log.with_suffix(".terminal.txt"), log.with_suffix(".transcript.txt")
    argv = (*command, *cli_arguments(recipe, model, flags, transcript))

    session = converse(argv, flags, box, log=log, screen=screen, timeout=recipe.run.timeout, examine=examiner(box))
    if transcript.exists():
        said = reply.from_transcript(transcript.read_bytes().decode(errors="replace"), recipe.run.prompt)
    elif flags.has_chat_ui:
        said = reply.from_chat_screen(screen.read_bytes().decode(errors="replace"), recipe.run.prompt)
    else:
        said = reply.from_bare_screen(screen.read_bytes().decode(errors="replace"))
    return Answer(argv, session, said)
