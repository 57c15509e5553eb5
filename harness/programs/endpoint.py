"""llama-server's HTTP API. Its answers are untrusted: bounded in size and time, and checked for shape."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import TypeAdapter

from harness.schema.server import Message
from harness.schema.server_settings import is_loopback

T = TypeVar("T")

MAX_ANSWER_BYTES = 32 << 20
_CHAT = "/v1/chat/completions"


class RequestError(Exception):
    def __init__(self, text: str, status: int | None = None, timed_out: bool = False) -> None:
        super().__init__(text)
        self.status = status
        """Null if no whole answer came."""
        self.timed_out = timed_out


@dataclass(frozen=True)
class Completion:
    text: str
    thinking: str
    finish_reason: str | None


@contextmanager
def connect(url: str, api_key: str | None, timeout: int, log: Path) -> Iterator["Endpoint"]:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    # A proxy from the environment cannot reach this host's loopback.
    local = is_loopback(httpx.URL(url).host)
    limits = httpx.Limits(max_keepalive_connections=0)  # the server closes idle ones, which would fail a request
    waits = httpx.Timeout(timeout, connect=10)
    with httpx.Client(base_url=url, headers=headers, timeout=waits, limits=limits, trust_env=not local) as client:
        yield Endpoint(url, client, timeout, log)


@dataclass(frozen=True)
class Endpoint:
    url: str
    client: httpx.Client
    timeout: int
    log: Path
    """Gets each request with its answer, as a line of JSON."""

    def text(
        self, path: str, body: object = None, logged: bool = True, on_piece: Callable[[bytes], None] = lambda _: None
    ) -> str:
        deadline, data = time.monotonic() + self.timeout, bytearray()
        try:
            with self.client.stream("GET" if body is None else "POST", path, json=body) as response:
                for piece in response.iter_bytes():
                    on_piece(piece)
                    data += piece
                    if len(data) > MAX_ANSWER_BYTES or time.monotonic() > deadline:
                        raise RequestError(f"{path} answers without end", timed_out=True)
        except httpx.HTTPError as error:
            slow = isinstance(error, httpx.ReadTimeout)
            why = f"no answer within {self.timeout} s" if slow else str(error) or type(error).__name__
            raise RequestError(f"{path}: {why}", timed_out=slow) from None
        text = data.decode(errors="replace")
        if logged:
            with self.log.open("a") as file:
                print(
                    json.dumps({"path": path, "sent": body, "status": response.status_code, "answer": text}), file=file
                )
        if response.status_code != 200:
            raise RequestError(f"{path}: HTTP {response.status_code}: {_complaint(text)}", response.status_code)
        return text

    def field(self, kind: type[T], path: str, body: object = None, at: Sequence[str | int] = ()) -> T:
        """The part of a JSON answer that lies `at` some keys."""
        text = self.text(path, body)
        with shape_of(path):
            data = json.loads(text)
            for key in at:
                data = data[key]
            return TypeAdapter(kind).validate_python(data)

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return self.field(list[int], "/tokenize", {"content": text, "add_special": add_special}, ["tokens"])

    def piece(self, token: int) -> str:
        return self.field(str, "/detokenize", {"tokens": [token]}, ["content"])

    def apply_template(self, messages: Sequence[Message]) -> str:
        return self.field(str, "/apply-template", {"messages": messages}, ["prompt"])

    def chat(
        self, messages: Sequence[Message], tokens: int, seed: int, stream: bool = False, logged: bool = True
    ) -> Completion:
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "seed": seed, "stream": stream}
        text = self.text(_CHAT, body, logged)
        with shape_of(_CHAT):
            if not stream:
                return _joined(json.loads(text)["choices"][:1], "message")
            *events, last = re.findall(r"^data: ?([^\r\n]*)", text, re.MULTILINE)
            if last != "[DONE]":
                raise RequestError(f"{_CHAT}: the stream broke off: {_complaint(last)}", 200)
            return _joined([choice for event in events for choice in json.loads(event)["choices"]], "delta")

    def tokens_counted(self, logged: bool = True) -> float | None:
        """The tokens generated so far by /metrics, or None where that is off."""
        try:
            text = self.text("/metrics", logged=logged)
        except RequestError as error:
            if error.status in (404, 501):
                return None
            raise
        with shape_of("/metrics"):
            return float(re.findall(r"^llamacpp:tokens_predicted_total (\S+)", text, re.MULTILINE)[0])

    def exact_tokens_counted(self, logged: bool = True) -> float | None:
        """None also from a million on, where the six digits of /metrics no longer show a short reply."""
        count = self.tokens_counted(logged)
        return count if count is not None and count < 1e6 else None

    def activity(self) -> object | None:
        """A value that changes whenever the server generates, or None if it offers none. A refusal may change it."""
        with suppress(RequestError), shape_of("/slots"):
            return [slot.get("id_task") for slot in json.loads(self.text("/slots", logged=False))]
        with suppress(RequestError):
            return self.tokens_counted()
        return None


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
    return Completion(_valid(text).strip(), _valid(thinking).strip(), reason and _valid(str(reason)))


def _complaint(text: str) -> str:
    with suppress(RequestError), shape_of(""):
        text = str(json.loads(text)["error"]["message"])
    return _valid(text[:200])


def _valid(text: str) -> str:
    """JSON can hold half a character, which no record can."""
    return text.encode(errors="replace").decode()
