"""The build's llama-server, started with a recipe's settings, and what its process and its log can tell."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.checks.outcome import Outcome, failed
from harness.checks.process import judge_death
from harness.models.gguf_file import Model
from harness.parsers.llama_log import read_facts
from harness.parsers.log_facts import LogFacts
from harness.programs import llama_server
from harness.programs.endpoint import Endpoint, RequestError, connect
from harness.programs.flags.command_lines import server_arguments
from harness.schema.build import SERVER
from harness.schema.recipe import Recipe
from harness.steps.run_model import Rig
from harness.steps.server.requests import REQUESTS, await_health, explain_request
from harness.system import host, logfile

_LOG_LAG_SECONDS = 5


@dataclass(frozen=True)
class LiveServer:
    argv: tuple[str, ...]
    env: Mapping[str, str]
    running: llama_server.Running
    endpoint: Endpoint
    memory_bytes: int

    def healthy(self) -> Outcome:
        return await_health(self.endpoint, self._listens)

    def still_runs(self) -> None:
        if self.running.status() is not None:
            raise RequestError("it ended")

    def _listens(self) -> bool:
        self.still_runs()
        return self.running.listens()

    def facts(self) -> LogFacts:
        return read_facts(logfile.from_file(self.running.log), "json" if "--log-jsonl" in self.argv else "text")

    def facts_of_the_load(self) -> LogFacts:
        deadline = time.monotonic() + _LOG_LAG_SECONDS
        while not ((facts := self.facts()).load.splits or facts.ran) and time.monotonic() < deadline:
            time.sleep(0.05)  # a thread of its own writes the log
        return facts

    def explain(self, error: RequestError) -> Outcome:
        status = self.running.status(wait=0 if error.status or error.timed_out else _LOG_LAG_SECONDS)
        if self.running.flooded:
            return failed("", "timeout", f"{SERVER} printed without end", f"Read the end of {self.running.log.name}.")
        if status is None:
            return explain_request(error)
        return judge_death(SERVER, status, self.facts(), self.memory_bytes)


@contextmanager
def live_server(recipe: Recipe, model: Model, rig: Rig, log: Path, api_key: str | None = None) -> Iterator[LiveServer]:
    assert recipe.server
    port = llama_server.free_port(recipe.server)
    argv = (str(rig.binaries.program(SERVER)), *server_arguments(recipe, model.path, rig.flags_of(SERVER), port))
    env = {**rig.box.env, **({"LLAMA_API_KEY": api_key} if api_key else {})}
    memory = host.usable_memory()
    with (
        llama_server.serving(argv, port, env, rig.box.cwd, log) as running,
        connect(
            llama_server.url_of(recipe.server.host, port), api_key, recipe.run.timeout, log.parent / REQUESTS
        ) as endpoint,
    ):
        yield LiveServer(argv, env, running, endpoint, memory)
