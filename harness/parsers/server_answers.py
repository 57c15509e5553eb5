"""llama-server's answers, read from their text. They are untrusted, so each is checked for its shape."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import BaseModel

from harness.parsers.answers import read_call
from harness.parsers.lines import Log, valid_text
from harness.schema.server import Choice, Continuation, Slot
from harness.schema.server_api import Completion as Completion
from harness.schema.server_api import Drafting

CHAT, COMPLETION, METRICS, SLOTS = "/v1/chat/completions", "/completion", "/metrics", "/slots"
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
            return _joined([json.loads(text)], "message")
        *events, last = re.findall(r"^data: ?([^\r\n]*)", text, re.MULTILINE)
        if last != "[DONE]":
            raise RequestError(f"{CHAT}: the stream broke off: {error_message(last)}", 200)
        return _joined([json.loads(each) for each in events], "delta")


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
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise RequestError(f"{path}: the answer is not what llama-server sends", 200) from None


def _joined(events: Sequence[Mapping[str, Any]], key: str) -> Completion:
    choices = [each["choices"][0] for each in events if each["choices"]]
    parts = [each[key] for each in choices]
    text, thinking = ("".join(each.get(name) or "" for each in parts) for name in ("content", "reasoning_content"))
    reason = choices[-1].get("finish_reason")
    listed = _joined_calls(parts) if key == "delta" else parts[0].get("tool_calls") or ()
    last = {name: value for each in events for name, value in each.items() if value}
    usage = last.get("usage")
    settings = last.get("__verbose", {}).get("generation_settings", {})
    return Completion(
        valid_text(text).strip(),
        valid_text(thinking).strip(),
        valid_text(str(reason)) if reason else None,
        calls=tuple({name: valid_text(value) for name, value in read_call(each).items()} for each in listed),
        call_ids=tuple(valid_text(str(each.get("id") or "")) for each in listed),
        usage=(int(usage["prompt_tokens"]), int(usage["completion_tokens"])) if usage else None,
        cached=_cached(usage or {}, last.get("timings", {})),
        keeps_reasoning=settings.get("reasoning_format") in ("none", "deepseek-legacy"),
        has_grammar=bool(settings.get("grammar")),
    )


def _joined_calls(deltas: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Add up the pieces of each call, as OpenAI's clients do."""
    calls: dict[int, dict[str, str]] = {}
    for piece in (each for delta in deltas for each in delta.get("tool_calls") or ()):
        call = calls.setdefault(piece["index"], {"id": "", "name": "", "arguments": ""})
        call["id"] = piece.get("id") or call["id"]
        for name in ("name", "arguments"):
            call[name] += (piece.get("function") or {}).get(name) or ""
    return list(calls.values())


def _cached(usage: Mapping[str, Any], timings: Mapping[str, Any]) -> int | None:
    if "prompt_n" in timings and usage:
        return int(usage["prompt_tokens"]) - int(timings["prompt_n"])
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return None if cached is None else int(cached)


def read_slots(text: str) -> list[Slot]:
    with shape_of(SLOTS):
        return [
            Slot.model_validate(each | {"seed": each.get("params", {}).get("seed"), "generated": _generated(each)})
            for each in json.loads(text)
        ]


def _generated(slot: Mapping[str, Any]) -> object:
    """Older servers give one object where newer ones give a list."""
    progress = slot.get("next_token") or {}
    return (progress[0] if isinstance(progress, list) else progress).get("n_decoded", 0)


def read_drafting(text: str) -> Drafting:
    """The counts are absent if nothing was drafted."""
    with shape_of(COMPLETION):
        answer = json.loads(text)
        kinds = valid_text(answer.get("generation_settings", {}).get("speculative.types", "")).split(",")
        return Drafting(
            has_draft_model=False,
            kinds=tuple(each for each in kinds if each not in ("", "none")),
            drafted=answer["timings"].get("draft_n", 0),
            accepted=answer["timings"].get("draft_n_accepted", 0),
        )


def error_message(text: str) -> str:
    with suppress(RequestError), shape_of(""):
        text = str(json.loads(text)["error"]["message"])
    return valid_text(text[:200])
