"""Start the build's llama-server with a recipe's settings, and observe its process."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from harness.observers.gpu_memory import read_driver
from harness.observers.libraries import loaded_files
from harness.parsers.llama_log import read_facts
from harness.parsers.server_answers import REQUESTS, RequestError
from harness.programs import llama_server
from harness.programs.endpoint import Endpoint, connect
from harness.programs.flags.command_lines import server_arguments
from harness.schema.build import SERVER
from harness.schema.server_observations import FailedRequest, Health
from harness.steps.base import Context
from harness.steps.observe import about_model
from harness.system import host, logfile

_LOG_LAG_SECONDS = 5


def await_health(endpoint: Endpoint, is_ready_to_ask: Callable[[], bool] = lambda: True) -> Health:
    """Wait until /health answers. `is_ready_to_ask` raises `RequestError` if there is no point in waiting."""
    started = time.monotonic()
    while time.monotonic() - started < endpoint.timeout:
        try:
            if is_ready_to_ask():
                endpoint.text("/health", logged=False)
                return Health(seconds=round(time.monotonic() - started, 3))
        except RequestError as error:
            if error.status != 503:
                raise
        time.sleep(0.05)
    raise RequestError(f"the server was still loading after {endpoint.timeout} s", timed_out=True)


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
        return await_health(self.endpoint, self._listens)

    def still_runs(self) -> None:
        if self.running.status() is not None:
            raise RequestError("it ended")

    def _listens(self) -> bool:
        self.still_runs()
        return self.running.listens()

    def observe(self) -> dict[str, Any]:
        """Copy the log of the load into the run's folder, and return the fields of an `Observation`."""
        deadline, pid = time.monotonic() + _LOG_LAG_SECONDS, self.running.child.pid
        while not self._has_logged_the_load() and time.monotonic() < deadline:
            time.sleep(0.05)  # llama.cpp writes its log from another thread
        self._copy_log()
        return {
            "program": SERVER,
            "status": None,
            "loaded": loaded_files(pid, self.env),
            "driver": read_driver(pid, self.env),
            **about_model(self.context.model, self.log_format),
        }

    def failed_request(self, check: str, error: RequestError) -> FailedRequest:
        """Add what became of the process. A server that dropped a connection may take a moment to end."""
        status = self.running.status(wait=0 if error.status or error.timed_out else _LOG_LAG_SECONDS)
        self._copy_log()
        process = {"exit_status": status, "flooded": self.running.flooded, "memory_bytes": self.memory_bytes}
        return failed_request(check, error).model_copy(update={**process, "log_format": self.log_format})

    def _has_logged_the_load(self) -> bool:
        facts = read_facts(logfile.from_file(self.running.log), self.log_format)
        return bool(facts.load.splits or facts.ran)

    def _copy_log(self) -> None:
        self.context.folder.copy_log(self.running.log, self.running.log.name)


@contextmanager
def live_server(context: Context, log: str, api_key: str | None = None) -> Iterator[LiveServer]:
    recipe, box, folder = context.recipe, context.box, context.folder
    assert recipe.server
    port = llama_server.free_port(recipe.server)
    arguments = server_arguments(recipe, context.model.path, context.flags_of(SERVER), port)
    argv = (str(context.binaries.program(SERVER)), *arguments)
    env = {**box.env, **({"LLAMA_API_KEY": api_key} if api_key else {})}
    memory, url = host.usable_memory(), llama_server.url_of(recipe.server.host, port)
    with (
        llama_server.serving(argv, port, env, box.cwd, folder.path(log)) as running,
        connect(url, api_key, recipe.run.timeout, folder.path(REQUESTS)) as endpoint,
    ):
        yield LiveServer(context, argv, env, running, endpoint, memory)
