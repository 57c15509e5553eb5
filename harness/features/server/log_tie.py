"""Sends a server one small request and watches for it in a log, to show that the log is that server's."""

import secrets
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from pydantic import BaseModel, FiniteFloat

from harness.features.server.checks.log_tie import shows_challenge
from harness.observers import live_process
from harness.observers.listener import Binding, Writer, describe_listener, find_bindings, find_writers
from harness.parsers.log_facts import Timing
from harness.parsers.server_answers import RequestError
from harness.parsers.server_log import read_timings
from harness.programs.endpoint import BindingEndpoint, Endpoint
from harness.schema.model import Workload
from harness.schema.server import Challenge, Inputs, ListeningProcess, LogTie
from harness.system import logfile

WAIT_SECONDS = 5.0
"""How long the log may lag. llama.cpp writes it from a thread, and a pipe or a network may follow."""
_POLL_SECONDS = 0.05
_MAX_WORDS, _MAX_TOKENS = 12, 120


class _Timings(BaseModel):
    """The part of a reply's timings that is also logged."""

    prompt_ms: FiniteFloat
    prompt_n: int
    predicted_ms: FiniteFloat
    predicted_n: int


def observe_tie(endpoint: Endpoint, log: Path, workload: Workload = Workload.CHAT) -> LogTie:
    """Challenge the server, and observe who listens at its address and who writes `log`. Copy the log afterwards."""
    bindings, size = find_bindings(*endpoint.address), _size_of(log)
    challenge, error = None, None
    is_binding = isinstance(endpoint, BindingEndpoint)
    if is_binding:
        path = "/v1/completions" if workload.generates else "/v1/embeddings"
        endpoint.text(path, {"prompt": "a", "input": "a", "max_tokens": 2}, logged=False)
        was_logged = _wait_until_logged(lambda timings: any(True for _ in timings), log, size)
    else:
        try:
            challenge = _send_challenge(endpoint) if workload.generates else _send_inputs(endpoint)
        except RequestError as refusal:
            error = str(refusal)
        was_logged = challenge is not None and _wait_until_logged(
            partial(shows_challenge, challenge=challenge), log, size
        )
    writers = find_writers(log)
    modes = {each.appends for each in writers}
    return LogTie(
        challenge=challenge,
        is_binding=is_binding,
        challenge_error=error,
        challenge_was_logged=was_logged,
        listeners=len(bindings),
        listener=_listening_process(bindings, writers),
        listener_changed=find_bindings(*endpoint.address) != bindings,
        servers_writing=len({each.pid for each in writers if each.is_server}),
        is_appended=None if not modes or None in modes else all(modes),
    )


def _send_challenge(endpoint: Endpoint) -> Challenge:
    """The prompt's length is random, so that another request is unlikely to have the same figures."""
    prompt = " ".join("a" * (1 + secrets.randbelow(_MAX_WORDS)))
    body = {"prompt": prompt, "n_predict": 2, "ignore_eos": True, "cache_prompt": False, "temperature": 0}
    return Challenge(**endpoint.field(_Timings, "/completion", body, ["timings"]).model_dump())


def _send_inputs(endpoint: Endpoint) -> Inputs:
    token = endpoint.tokenize("a")[-1:]
    first, second = (2 + secrets.randbelow(_MAX_TOKENS) for _ in range(2))
    for length in (first, second):
        endpoint.text("/embeddings", {"input": token * length}, logged=False)
    return Inputs(tokens=(first, second))


def _wait_until_logged(is_in: Callable[[Iterable[Timing]], bool], log: Path, old_size: int) -> bool:
    """Search only what was added since the log had `old_size`. A pipe is not read, because that would empty it."""
    deadline = time.monotonic() + WAIT_SECONDS
    while log.is_file():
        start = old_size if _size_of(log) >= old_size else 0  # the log may have been rotated
        if is_in(read_timings(logfile.from_file(log, start))):
            return True
        if time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    return False


def _size_of(log: Path) -> int:
    return log.stat().st_size if log.is_file() else 0


def _listening_process(bindings: list[Binding], writers: list[Writer]) -> ListeningProcess | None:
    if (listener := describe_listener(bindings)) is None:
        return None
    arguments = live_process.arguments_of(listener.pid)
    has_log_open = any(each.pid == listener.pid for each in writers)
    return ListeningProcess(
        pid=listener.pid,
        address=listener.address,
        port=listener.port,
        started=listener.started,
        has_log_open=has_log_open,
        other_log=None if has_log_open or not listener.cwd else live_process.stderr_file(listener.pid),
        gpu_layers=live_process.gpu_layers(arguments),
        is_cpu_only=live_process.is_cpu_only(arguments, listener.mapped),
    )
