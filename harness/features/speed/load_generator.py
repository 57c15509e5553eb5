"""Callers that ask a llama-server at the same time, with the prompt cache off."""

import json
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from harness.parsers.lines import Log
from harness.parsers.server_answers import RequestError, shape_of
from harness.programs.endpoint import Endpoint
from harness.schema.speed import SpeedTest, TimedRequest

_PATH = "/completion"
_TEXT = (
    "The harbour master counted 17 boats at dawn, and by noon there were 23. She wrote each name in the ledger, "
    "checked the tide table twice, and then asked the pilot why the ferry from the north had not yet arrived."
)
_CHOSEN = {
    "threads": r"system_info: n_threads = (\d+)",
    "batch": r"llama_context: n_batch += (\d+)",
    "micro_batch": r"llama_context: n_ubatch += (\d+)",
    "cache_type_k": r"llama_kv_cache\w*: size = .* K \((\w+)\)",
    "cache_type_v": r"llama_kv_cache\w*: size = .* V \((\w+)\)",
}


def rounds(endpoint: Endpoint, work: SpeedTest, count: int, seed: int) -> list[list[TimedRequest]]:
    """In each round every caller sends one request. A round that warms the server up is left out."""
    assert work.callers
    words, before = endpoint.tokenize(_TEXT), _counted(endpoint)
    prompts = [list(islice(cycle(words), start, start + work.depth)) for start in range(work.callers)]
    pool = ThreadPoolExecutor(work.callers)
    try:
        timed = [list(pool.map(lambda ids: _ask(endpoint, ids, work.tokens, seed), prompts)) for _ in range(count + 1)]
    finally:
        pool.shutdown(wait=False)  # after Ctrl-C, stopping the server ends the requests
    requests = work.callers * (count + 1)
    sent, after = (requests * work.depth, requests * work.tokens), _counted(endpoint)
    if not all(map(adds_up, before, sent, after)):
        counted = tuple(end - start for start, end in zip(before, after, strict=True))
        raise RequestError(f"/metrics counts {counted} prompt and generated tokens, and the callers {sent}", 200)
    return timed[1:]


def adds_up(before: int, sent: int, after: int) -> bool:
    """/metrics prints six digits, so from a million on each reading may be off by half of its last one."""
    slack = sum(10 ** (len(str(count)) - 6) // 2 for count in (before, after) if count >= 10**6)
    return bool(abs(after - before - sent) <= slack)


def conditions(log: Log) -> dict[str, str]:
    """The settings that the server chose for itself, from the start of its log."""
    text = next(iter(log.pieces), "")
    return {name: found[1] for name, pattern in _CHOSEN.items() if (found := re.search(pattern, text))}


def _counted(endpoint: Endpoint) -> list[int]:
    text = endpoint.text("/metrics", logged=False)
    with shape_of("/metrics"):
        names = ("prompt_tokens_total", "tokens_predicted_total")
        return [round(float(re.findall(rf"^llamacpp:{name} (\S+)", text, re.MULTILINE)[0])) for name in names]


def _ask(endpoint: Endpoint, prompt: Sequence[int], tokens: int, seed: int) -> TimedRequest:
    body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "seed": seed}
    fixed = {"stream": True, "cache_prompt": False, "ignore_eos": True}
    arrivals: list[float] = []

    def note(piece: bytes) -> None:
        if b"data:" in piece:  # while a request waits, the server sends pings
            arrivals.append(time.perf_counter())

    sent = time.perf_counter()
    text = endpoint.text(_PATH, body | fixed, logged=False, on_piece=note)
    with shape_of(_PATH):
        last = json.loads(re.findall(r"^data: ?(\{[^\r\n]*)", text, re.MULTILINE)[-1])
        if "error" in last:
            raise RequestError(f"{_PATH}: {last['error']['message']!r:.200}", 200)
        done = (last["timings"]["prompt_n"], last["timings"]["predicted_n"])
        timed = TimedRequest(sent=sent, first_token=arrivals[0], done=arrivals[-1])
    if done != (len(prompt), tokens):
        raise RequestError(f"the server computed {done} prompt and generated tokens, not {(len(prompt), tokens)}", 200)
    return timed
