"""Token ids from llama-server, for binaries that have no llama-tokenize."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.errors import StageError
from harness.parsers.llama_log import read_facts
from harness.parsers.server_answers import RequestError
from harness.programs import llama_server
from harness.programs.clean_environment import Sandbox
from harness.programs.endpoint import await_health, connect
from harness.schema.build import SERVER
from harness.schema.settings import LOOPBACK, ServerSettings
from harness.system import logfile


@contextmanager
def tokenizing(command: Sequence[str], model: Path, box: Sandbox, log: Path) -> Iterator[Callable[[str], list[int]]]:
    port = llama_server.free_port(ServerSettings())
    argv = [*command, "-m", str(model), "-c", "256", "-ngl", "0", "--host", LOOPBACK, "--port", str(port)]
    url, requests = llama_server.url_of(LOOPBACK, port), log.with_suffix(".requests.jsonl")
    try:
        with (
            llama_server.serving(argv, port, box, log) as running,
            connect(url, box.env.get("LLAMA_API_KEY"), 600, requests) as endpoint,
        ):
            await_health(endpoint, running.is_listening)
            yield endpoint.tokenize
    except RequestError as error:
        if found := read_facts(logfile.from_file(log)).failure:
            raise StageError.from_failure(found, "model") from None
        raise StageError("crash", "model", f"{SERVER} gave no tokens: {error}", f"Read {log.name}.") from None
