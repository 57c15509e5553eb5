"""What every workload gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from harness.launchers.base import Live
from harness.observers.gpu_memory import read_driver
from harness.observers.libraries import loaded_files
from harness.programs.clean_environment import Sandbox
from harness.programs.reply import Reply
from harness.programs.terminal import Session
from harness.schema.observation import DriverReading
from harness.schema.workload import Answers


@dataclass(frozen=True)
class Examined:
    """The live process, with the model loaded."""

    loaded: dict[str, str] | None = None
    driver: DriverReading | None = None


class Answer(NamedTuple):
    argv: tuple[str, ...]
    session: Session[Examined]
    reply: Reply
    answers: Answers = Answers()


def examiner(box: Sandbox) -> Callable[[Live], Examined]:
    return lambda live: Examined(loaded_files(live, box.env), read_driver(live.pid, box.env))
