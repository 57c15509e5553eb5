"""Run a workload through llama-server: start it, ask once, examine it, and stop it."""

import signal
from collections.abc import Sequence
from pathlib import Path

from harness.parsers.server_answers import RequestError
from harness.processes import requests
from harness.programs import llama_server
from harness.programs.clean_environment import Sandbox
from harness.programs.endpoint import Endpoint, await_health, connect
from harness.programs.flags.command_lines import server_arguments
from harness.programs.flags.help import Flags
from harness.programs.reply import Reply
from harness.programs.terminal import Session
from harness.schema.recipe import Recipe
from harness.schema.server_settings import ServerSettings
from harness.schema.workload import Answers, Workload
from harness.workloads.base import Answer, Examined, examiner

_SECONDS_TO_END = 60


def answer(
    command: Sequence[str], recipe: Recipe, model: Path, flags: Flags, box: Sandbox, log: Path, workload: Workload
) -> Answer:
    """The recipe's `server` section is left to the server's own checks, as it is with llama-cli."""
    port = llama_server.free_port(settings := ServerSettings())
    arguments = server_arguments(recipe.model_copy(update={"server": settings}), model, flags, port, in_full=True)
    argv, url = (*command, *arguments), llama_server.url_of(settings.host, port)
    with (
        llama_server.serving(argv, port, box, log) as running,
        connect(url, box.env.get("LLAMA_API_KEY"), recipe.run.timeout, log.with_suffix(".requests.jsonl")) as endpoint,
    ):
        try:
            await_health(endpoint, running.is_listening)
            reply = _ask(endpoint, recipe) if workload.generates else Reply()
            answers = requests.ask(endpoint, workload)
        except RequestError as error:
            status = running.status(wait=0 if error.status or error.timed_out else _SECONDS_TO_END)
            if status is not None or not error.status:
                return Answer(argv, Session(status, None if status is not None else f"failed: {error}", None), Reply())
            reply, answers = Reply(refusal=str(error)), Answers()
        seen = examiner(box)(live) if (live := running.process()) else None
        return Answer(argv, _stopped(running, seen), reply, answers)


def _ask(endpoint: Endpoint, recipe: Recipe) -> Reply:
    said = endpoint.chat([{"role": "user", "content": recipe.run.prompt}], recipe.run.tokens, recipe.run.seed)
    return Reply(said.text, said.thinking)


def _stopped(running: llama_server.Running, seen: Examined | None) -> Session[Examined]:
    """A server handles the signal and exits 0, unless it gets the signal before it has set that up."""
    running.child.terminate()
    status = running.status(wait=_SECONDS_TO_END)
    why = "did not end when it was asked to" if status is None else None
    return Session(0 if status == -signal.SIGTERM else status, why, seen)
