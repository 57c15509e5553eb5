"""llama-server's answers, read from their text. They are untrusted, so each is checked for its shape."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from harness.parsers.answers import Call, read_call
from harness.parsers.lines import Log, valid_text
from harness.schema.server import Choice, Continuation

CHAT, COMPLETION, METRICS = "/v1/chat/completions", "/completion", "/metrics"
REQUESTS = "requests.jsonl"
NOT_OFFERED = (404, 501)
MOST_EXACT = 1e6
"""From here on, the six digits of /metrics no longer show a short reply."""


class RequestError(Exception):
    def __init__(self, text: str, status: int | None = None, timed_out: bool = False) -> None:
        super().__init__(text)
        self.status = status
        """None if no whole answer came."""
        self.timed_out = timed_out


@dataclass(frozen=True)
class Completion:
    text: str
    thinking: str
    finish_reason: str | None
    calls: tuple[Call, ...] = ()


class Exchange(BaseModel):
    """A line of requests.jsonl."""

    path: str
    sent: Any
    status: int
    answer: str


def read_exchanges(log: Log) -> list[Exchange]:
    return [Exchange.model_validate(line) for line in json_lines(log)]


def json_lines(log: Log) -> list[Any]:
    """Return the value of each whole line. A full disk can cut the last one short."""
    return [json.loads(line) for line in "".join(log.pieces).split("\n")[:-1]]


def read_completion(text: str, stream: bool) -> Completion:
    with shape_of(CHAT):
        if not stream:
            return _joined(json.loads(text)["choices"][:1], "message")
        *events, last = re.findall(r"^data: ?([^\r\n]*)", text, re.MULTILINE)
        if last != "[DONE]":
            raise RequestError(f"{CHAT}: the stream broke off: {error_message(last)}", 200)
        return _joined([choice for event in events for choice in json.loads(event)["choices"]], "delta")


def read_continuation(text: str, prompt_tokens: int) -> Continuation:
    with shape_of(COMPLETION):
        answer = json.loads(text)
        listed = answer.get("completion_probabilities", ())
        choices = [
            Choice(token=each["id"], likely={top["id"]: _probability(top["logprob"]) for top in each["top_logprobs"]})
            for each in listed
        ]
        if not choices:  # tokens that end inside a character are held back, and then have no probabilities
            choices = [Choice(token=token, likely={}) for token in answer["tokens"]]
        cached = prompt_tokens - answer["timings"]["prompt_n"]
        return Continuation(text=valid_text(answer["content"]), choices=tuple(choices), cached=cached)


def _probability(logarithm: float | None) -> float:
    """JSON has null for NaN."""
    return 0 if logarithm is None else round(math.exp(min(logarithm, 0)), 4)


def read_tokens_counted(text: str) -> float:
    with shape_of(METRICS):
        return float(re.findall(r"^llamacpp:tokens_predicted_total (\S+)", text, re.MULTILINE)[0])


@contextmanager
def shape_of(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise RequestError(f"{path}: the answer is not what llama-server sends", 200) from None


def _joined(choices: Sequence[Mapping[str, Any]], key: str) -> Completion:
    text, thinking = (
        "".join(each[key].get(part) or "" for each in choices) for part in ("content", "reasoning_content")
    )
    reason = choices[-1].get("finish_reason")
    listed = choices[0][key].get("tool_calls") or () if key == "message" else ()
    calls = tuple({name: valid_text(value) for name, value in read_call(each).items()} for each in listed)
    return Completion(valid_text(text).strip(), valid_text(thinking).strip(), reason and valid_text(str(reason)), calls)


def error_message(text: str) -> str:
    with suppress(RequestError), shape_of(""):
        text = str(json.loads(text)["error"]["message"])
    return valid_text(text[:200])
