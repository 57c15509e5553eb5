"""A server that is being checked, whoever started it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.checks.requests import FAILED_REQUEST
from harness.llama_flags import Flag
from harness.models.gguf_file import Extra, Model
from harness.observers.live_process import arguments_of
from harness.parsers.server_answers import RequestError
from harness.programs.endpoint import Endpoint
from harness.recipe.server_inputs import ServerInputs
from harness.records.run_folder import RunFolder
from harness.schema.model import Original, Workload
from harness.schema.recipe import Recipe
from harness.schema.server import FailedRequest
from harness.system.progress import Progress

Requests = Iterable[tuple[str, Callable[[], None]]]
"""For each check, the function that asks the server and stores the answers."""


@dataclass(frozen=True)
class Session:
    recipe: Recipe
    folder: RunFolder
    progress: Progress
    endpoint: Endpoint
    inputs: ServerInputs
    model: Model | None
    original: Original | None
    beside: Path | None
    """The folder around the weights, where a client script may be."""
    workload: Workload = Workload.CHAT
    extras: tuple[Extra, ...] = ()
    pid: int | None = None
    """Of the process that holds the model, if that can be seen from here."""

    def values_of(self, flag: Flag) -> list[str]:
        """Return what the server's process was given for a flag or, if that cannot be seen, what the recipe gives."""
        if self.pid and (arguments := arguments_of(self.pid)):
            with suppress(psutil.Error, OSError):
                return flag.values(arguments, psutil.Process(self.pid).environ())
        return flag.values(self.recipe.server_words, self.recipe.run.env)


def send(
    folder: RunFolder, requests: Requests, describe: Callable[[str, RequestError], FailedRequest]
) -> Iterator[None]:
    """Yield after each check's requests. A request that fails is stored, and ends the rest."""
    for check, ask in requests:
        try:
            ask()
        except RequestError as error:
            folder.write(FAILED_REQUEST, describe(check, error))
            yield
            return
        yield
