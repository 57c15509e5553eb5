"""llama-server's HTTP API. Its answers are untrusted: bounded in size and time, and checked for shape."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx
from pydantic import TypeAdapter

from harness.parsers import server_answers as answers
from harness.parsers.server_answers import (
    CHAT,
    Completion,
    RequestError,
    shape_of,
)
from harness.schema.server import Health, Message, Slot
from harness.schema.settings import is_loopback

T = TypeVar("T")

MAX_ANSWER_BYTES = 32 << 20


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

    @property
    def address(self) -> tuple[str, int]:
        """The server's host and port."""
        url = httpx.URL(self.url)
        return url.host, url.port or (443 if url.scheme == "https" else 80)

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
            exchange = {"path": path, "sent": body, "status": response.status_code, "answer": text}
            with self.log.open("a") as file:
                print(json.dumps(exchange), file=file)
        if (status := response.status_code) != 200:
            raise RequestError(f"{path}: HTTP {status}: {answers.error_message(text)}", status)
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

    def apply_template(self, messages: Sequence[Message], fields: Mapping[str, object] = {}) -> str:
        return self.field(str, "/apply-template", {"messages": messages, **fields}, ["prompt"])

    def chat(
        self,
        messages: Sequence[Message],
        tokens: int,
        seed: int,
        stream: bool = False,
        logged: bool = True,
        tools: Sequence[object] = (),
        fields: Mapping[str, object] = {},
    ) -> Completion:
        """`fields` are more of the request's, and replace those that are set here."""
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "seed": seed, "stream": stream}
        body |= {**({"tools": tools} if tools else {}), **fields}
        return answers.read_completion(self.text(CHAT, body, logged), stream)

    def slots(self) -> list[Slot] | None:
        """Return None if /slots is off, or a proxy keeps it back."""
        try:
            return answers.read_slots(self.text(answers.SLOTS, logged=False))
        except RequestError as error:
            if error.status in (*answers.NOT_OFFERED, 401, 403):
                return None
            raise

    def tokens_counted(self, logged: bool = True) -> float | None:
        """Return the tokens generated so far by /metrics, or None if that is off."""
        try:
            return answers.read_tokens_counted(self.text(answers.METRICS, logged=logged))
        except RequestError as error:
            if error.status in answers.NOT_OFFERED:
                return None
            raise

    def exact_tokens_counted(self, logged: bool = True) -> float | None:
        """Return the same, or None if the count is too large to show a short reply."""
        count = self.tokens_counted(logged)
        return count if count is not None and count < answers.MOST_EXACT else None

    def activity(self) -> object | None:
        """A value that changes whenever the server generates, or None if it offers none. A refusal may change it."""
        with suppress(RequestError), shape_of("/slots"):
            return [slot.get("id_task") for slot in json.loads(self.text("/slots", logged=False))]
        with suppress(RequestError):
            return self.tokens_counted()
        return None


def await_health(endpoint: Endpoint, is_ready_to_ask: Callable[[], bool] = lambda: True) -> Health:
    """Wait until /health answers. `is_ready_to_ask` raises `RequestError` if there is no point in waiting."""
    started = time.monotonic()
    while time.monotonic() - started < endpoint.timeout:
        try:
            if is_ready_to_ask():
                is_binding = _ask_health(endpoint)
                return Health(seconds=round(time.monotonic() - started, 3), is_binding=is_binding)
        except RequestError as error:
            if error.status != 503:
                raise
        time.sleep(0.05)
    raise RequestError(f"the server was still loading after {endpoint.timeout} s", timed_out=True)


def _ask_health(endpoint: Endpoint) -> bool:
    """Return whether the server is llama-cpp-python's. That has no /health, and listens once its model is loaded."""
    try:
        endpoint.text("/health", logged=False)
    except RequestError as error:
        with suppress(RequestError):
            if error.status == 404 and "/extras/tokenize" in endpoint.text("/openapi.json", logged=False):
                return True
        raise
    return False


class BindingEndpoint(Endpoint):
    """The API of `python -m llama_cpp.server`."""

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        ids = self.field(list[int], "/extras/tokenize", {"input": text}, ["tokens"])
        return ids if add_special else ids[len(self.tokenize("", add_special=True)) :]

    def count_prompt(self, messages: Sequence[Message]) -> int:
        text = self.text(CHAT, {"messages": messages, "max_tokens": 1, "temperature": 0}, logged=False)
        with shape_of(CHAT):
            return int(json.loads(text)["usage"]["prompt_tokens"])
