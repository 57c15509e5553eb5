"""Start the build's llama-server with a recipe's settings, and observe its process."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from harness.observers.gpu_memory import read_driver
from harness.observers.libraries import loaded_files
from harness.parsers.llama_log import read_facts
from harness.parsers.server_answers import REQUESTS, RequestError
from harness.programs import llama_server
from harness.programs.endpoint import Endpoint, await_health, connect
from harness.programs.flags.command_lines import server_arguments
from harness.schema.build import SERVER
from harness.schema.server_observations import FailedRequest, Health
from harness.steps.base import Context
from harness.steps.observe import about_model
from harness.system import host, logfile

_LOG_LAG_SECONDS = 5


def failed_request(check: str, error: RequestError) -> FailedRequest:
    return FailedRequest(check=check, error=str(error), http_status=error.status, timed_out=error.timed_out)


@dataclass(frozen=True)
class LiveServer:
    context: Context
    argv: tuple[str, ...]
    env: Mapping[str, str]
    running: llama_server.Running
    endpoint: Endpoint
    memory_bytes: int

    @property
    def log_format(self) -> Literal["text", "json"]:
        return "json" if "--log-jsonl" in self.argv else "text"

    def await_health(self) -> Health:
        return await_health(self.endpoint, self.running.is_listening)

    def observe(self) -> dict[str, Any]:
        """Copy the log of the load into the run's folder, and return the fields of an `Observation`."""
        deadline, live = time.monotonic() + _LOG_LAG_SECONDS, self.running.process()
        while not self._has_logged_the_load() and time.monotonic() < deadline:
            time.sleep(0.05)  # llama.cpp writes its log from another thread
        self._copy_log()
        return {
            "program": SERVER,
            "status": None,
            "loaded": live and loaded_files(live, self.env),
            "driver": live and read_driver(live.pid, self.env),
            **about_model(self.context.model, self.log_format, self.context.extras),
        }

    def failed_request(self, check: str, error: RequestError) -> FailedRequest:
        """Add what became of the process. A server that dropped a connection may take a moment to end."""
        status = self.running.status(wait=0 if error.status or error.timed_out else _LOG_LAG_SECONDS)
        self._copy_log()
        process = {"exit_status": status, "flooded": self.running.flooded, "memory_bytes": self.memory_bytes}
        return failed_request(check, error).model_copy(update={**process, "log_format": self.log_format})

    def _has_logged_the_load(self) -> bool:
        facts = read_facts(logfile.from_file(self.running.log), self.log_format)
        return bool(facts.ran or (facts.load.splits and not self.context.extras))

    def _copy_log(self) -> None:
        self.context.folder.copy_log(self.running.log, self.running.log.name)


@contextmanager
def live_server(context: Context, log: str, api_key: str | None = None, may_keep: bool = False) -> Iterator[LiveServer]:
    recipe, box, folder = context.recipe, context.box, context.folder
    assert recipe.server
    port = llama_server.free_port(recipe.server)
    flags = context.flags_of(SERVER)
    arguments = server_arguments(context.recipe_to_start(flags, is_served=True), context.model.path, flags, port)
    argv = (*context.binaries.command(SERVER), *arguments)
    box = box.with_env({"LLAMA_API_KEY": api_key} if api_key else {})
    memory, url = host.usable_memory(), llama_server.url_of(recipe.server.host, port)
    with (
        llama_server.serving(argv, port, box, folder.path(log), folder.secrets if may_keep else None) as running,
        connect(url, api_key, recipe.run.timeout, folder.path(REQUESTS)) as endpoint,
    ):
        yield LiveServer(context, argv, box.env, running, endpoint, memory)
