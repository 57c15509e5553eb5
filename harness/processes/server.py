"""Start the build's llama-server with a recipe's settings, observe its process, and stop it."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from harness.parsers.llama_log import read_facts
from harness.parsers.server_answers import RequestError
from harness.processes.context import Context
from harness.processes.observe import examine, observation
from harness.processes.requests import ask
from harness.processes.workloads import prompt_for
from harness.programs import llama_server
from harness.programs.command_lines import prefix_of, server_arguments
from harness.programs.endpoint import Endpoint, await_health, connect
from harness.schema.build import SERVER
from harness.schema.observation import Observation
from harness.schema.server import FailedRequest, Health
from harness.schema.settings import ServerSettings
from harness.system import host, logfile

_LOG_LAG_SECONDS, _SECONDS_TO_END = 5, 60


def failed_request(check: str, error: RequestError) -> FailedRequest:
    return FailedRequest(check=check, error=str(error), http_status=error.status, timed_out=error.timed_out)


@dataclass
class LiveServer:
    context: Context
    name: str
    argv: tuple[str, ...]
    running: llama_server.Running
    endpoint: Endpoint
    noted: dict[str, Any]
    """The fields of its `Observation` that are known so far."""

    @property
    def seen(self) -> Observation:
        context = self.context
        return observation(context.model, context.flags_of(SERVER).log_format, context.extras, **self.noted)

    def await_health(self) -> Health:
        return await_health(self.endpoint, self.running.is_listening)

    def examine(self) -> None:
        """Look at the process, and copy the log of the load into the run's folder."""
        deadline = time.monotonic() + _LOG_LAG_SECONDS
        while not self._has_logged_the_load() and time.monotonic() < deadline:
            time.sleep(0.05)  # llama.cpp writes its log from another thread
        self._copy_log()
        self.noted |= examine(self.running.process(), self.context.box.env)

    def failed_request(self, check: str, error: RequestError) -> FailedRequest:
        """Add what became of the process. A server that dropped a connection may take a moment to end."""
        status = self.running.status(wait=0 if error.status or error.timed_out else _LOG_LAG_SECONDS)
        self._copy_log()
        process = {"exit_status": status, "flooded": self.running.flooded}
        process |= self.seen.model_dump(include={"memory_bytes", "log_format"})
        return failed_request(check, error).model_copy(update=process)

    def give_up(self, error: RequestError) -> None:
        """Note a failed request as the end of the process."""
        self.noted |= {"status": self.failed_request("", error).exit_status, "stopped_because": f"failed: {error}"}

    def stop(self, patience: float = 10) -> None:
        """Ask it to end, and note how it did. One that takes longer is killed later, which is no crash."""
        self.running.child.terminate()
        status = self.running.status(wait=patience)
        self._copy_log()
        # A server handles the signal and exits 0, unless it gets the signal before it has set that up.
        self.noted["status"] = 0 if status == -signal.SIGTERM else status

    def _has_logged_the_load(self) -> bool:
        facts = read_facts(logfile.from_file(self.running.log), self.context.flags_of(SERVER).log_format)
        return bool(facts.ran or (facts.load.splits and not self.context.extras))

    def _copy_log(self) -> None:
        self.context.folder.copy_log(self.running.log, f"{self.name}.log")


@contextmanager
def serve(
    context: Context,
    name: str,
    api_key: str | None = None,
    *,
    requests: str = "",
    is_once: bool = False,
    may_keep: bool = False,
    routes: bool = False,
) -> Iterator[LiveServer]:
    """Yield a server that logs to NAME.log. With `is_once` it stands in for llama-cli, and logs as much."""
    recipe, folder, flags = context.recipe, context.folder, context.flags_of(SERVER)
    assert recipe.server
    port = llama_server.free_port(recipe.server)
    model = None if routes else context.model.path
    arguments = server_arguments(context.recipe_to_start(flags, not is_once), model, flags, port, is_once)
    argv = (*context.binaries.command(SERVER), *arguments)
    url = llama_server.url_of(recipe.server.host, port) + prefix_of(recipe.server.command)
    context = context.with_env({"LLAMA_API_KEY": api_key} if api_key else {})
    noted = {"program": SERVER, "memory_bytes": host.usable_memory()}
    exchanges = folder.path(requests or f"{name}.requests.jsonl")
    with (
        llama_server.serving(
            argv, port, context.box, folder.path(f"{name}.log"), folder.secrets if may_keep else None
        ) as running,
        connect(url, context.box.env.get("LLAMA_API_KEY"), recipe.run.timeout, exchanges) as endpoint,
    ):
        yield LiveServer(context, name, argv, running, endpoint, noted)


def ask_once(context: Context, name: str) -> tuple[tuple[str, ...], Observation]:
    """Do the workload through a server. The recipe's `server` section is left to the server's own checks."""
    program = context.recipe.server.command[:1] if context.recipe.server else ()  # a line's settings are in run.args
    plain = context.changed(recipe=context.recipe.model_copy(update={"server": ServerSettings(command=program)}))
    with serve(plain, name, is_once=True) as live:
        try:
            live.await_health()
            if context.workload.generates:
                run, prompt = context.recipe.run, prompt_for(context.workload, context.recipe.run)
                said = live.endpoint.chat([{"role": "user", "content": prompt}], run.tokens, run.seed)
                live.noted |= {"reply": said.text, "thinking": said.thinking}
            live.noted["answers"] = ask(live.endpoint, context.workload)
        except RequestError as error:
            if not error.status or live.running.status() is not None:
                live.give_up(error)
                return live.argv, live.seen
            live.noted["request_error"] = str(error)
        live.examine()
        live.stop(_SECONDS_TO_END)
        if live.noted["status"] is None:
            live.noted["stopped_because"] = "did not end when it was asked to"
        return live.argv, live.seen
