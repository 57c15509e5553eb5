"""Token ids from llama-tokenize, or from llama-server for binaries that have no llama-tokenize."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from harness.errors import StageError
from harness.parsers.llama_log import read_facts
from harness.parsers.server_answers import RequestError
from harness.programs import llama_server
from harness.programs.clean_environment import Sandbox
from harness.schema.build import SERVER, TOKENIZE
from harness.schema.settings import LOOPBACK, ServerSettings
from harness.system import logfile, process

_IDS = re.compile(r"^\[[\d, ]*\]$", re.MULTILINE)


def tokenize(command: process.Argv, model: Path, box: Sandbox, log: Path, text: str) -> list[int]:
    with NamedTemporaryFile(prefix="llama-harness-") as file:
        Path(file.name).write_bytes(text.encode())
        argv: process.Argv = [*command, "-m", model, "-f", file.name, "--ids", "--no-bos", "--no-escape"]
        env = {name: value for name, value in box.env.items() if not name.startswith("LLAMA_ARG_")}
        done = replace(box, env=env).run(argv, timeout=600, log=log)
    if done.ok and (lines := _IDS.findall(done.output)):
        return list(json.loads(lines[-1]))
    if found := read_facts(logfile.from_file(log)).failure:
        raise StageError(found.class_, "model", found.summary, found.hint, found.evidence)
    raise StageError("crash", "model", f"{TOKENIZE} gave no tokens: {done.last_line:.200}", f"Read {log.name}.")


@contextmanager
def tokenizing(command: Sequence[str], model: Path, box: Sandbox, log: Path) -> Iterator[Callable[[str], list[int]]]:
    from harness.programs.endpoint import await_health, connect  # imports httpx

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
