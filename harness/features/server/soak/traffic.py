"""The requests of a soak. They are a fixed set, so that a healthy server's prompt cache stops growing."""

import json
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

from harness.checks.retrieval import DOCUMENTS, QUERY
from harness.features.server.callers import GREEDY, telling_prompts
from harness.features.server.session import Session
from harness.parsers.server_answers import CHAT, COMPLETION, read_completion, read_continuation, shape_of
from harness.parsers.soak_answers import EMBEDDINGS, RERANK, read_chat, read_embedding, read_scores
from harness.schema.model import Workload
from harness.schema.soak_evidence import Answer

MOST_TOKENS = 48
"""No request asks for more."""
_LONG, _SHORT, _REPLY = 320, 32, 12
_WORDS = " ".join(DOCUMENTS).lower().replace(".", "").replace(",", "").split()
_FEATURES = {"tools": "tools", "stream": "streaming", "cancelled": "cancelling"}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "A city's weather.", "parameters": _CITY}}


class Request(NamedTuple):
    kind: str
    label: str
    path: str
    body: Mapping[str, object]
    read: Callable[[str], Answer | None] | None
    """Checks an answer's form, and returns what can be compared. Without it, the caller leaves after one piece."""

    @property
    def name(self) -> str:
        return f"{self.kind} {self.label}".strip()


Visit = tuple[Request, ...]
"""What one caller sends, in order."""


class Traffic(NamedTuple):
    timed: Request
    """Is sent alone after each round."""
    visits: tuple[Visit, ...]


def plan(session: Session, callers: int, mark: int) -> Traffic:
    """`mark` is the requests' seed. It changes no greedy answer, and tells them from other people's in /slots."""
    chance, endpoint = random.Random(session.recipe.run.seed), session.endpoint
    context = endpoint.field(int, "/props", at=["default_generation_settings", "n_ctx"])
    per_word = max(1, len(endpoint.tokenize(" ".join(_WORDS))) / len(_WORDS))
    longest = min(_LONG, context // max(callers, 2) - MOST_TOKENS)  # the slots may share one context

    def text(tokens: int) -> str:
        return " ".join(chance.choices(_WORDS, k=max(2, int(min(tokens, longest) / per_word))))

    if not session.workload.generates:
        first, *others = _rankings(text, chance) if session.workload is Workload.RERANK else _embeddings(text)
        return Traffic(first._replace(kind="timed"), tuple((each,) for each in others))
    visits = [*_completions(session, text), *(_chats(text) if session.workload.uses_template else ())]
    fresh = {"prompt": text(_SHORT), "n_predict": _REPLY, "ignore_eos": True, "cache_prompt": False}

    def marked(request: Request) -> Request:
        return request._replace(body={**request.body, "temperature": 0, "seed": mark})

    timed = marked(Request("timed", "", COMPLETION, fresh, _read_form))
    unchecked = session.recipe.server.unchecked if session.recipe.server else ()
    kept = (visit for visit in visits if _FEATURES.get(visit[0].kind) not in unchecked)
    return Traffic(timed, tuple(tuple(map(marked, visit)) for visit in kept))


def _embeddings(text: Callable[[int], str]) -> Iterator[Request]:
    for number, tokens in enumerate([_SHORT * 2, *[_SHORT] * 6, *[_LONG] * 2]):
        kind = "long" if tokens == _LONG else "short"
        yield Request(kind, str(number or ""), EMBEDDINGS, {"input": text(tokens)}, read_embedding)
    yield Request("batch", "", EMBEDDINGS, {"input": [text(_SHORT) for _ in range(4)]}, _read_form)


def _rankings(text: Callable[[int], str], chance: random.Random) -> Iterator[Request]:
    """Each has the one document that answers the query, so that its scores lie far apart."""
    for number in range(10):
        kind, documents = "long" if number > 7 else "short", [DOCUMENTS[0], DOCUMENTS[6], *chance.sample(DOCUMENTS, 1)]
        documents += [text(_LONG // 2)] * (kind == "long")
        chance.shuffle(documents)
        yield Request(kind, str(number or ""), RERANK, {"query": QUERY, "documents": documents}, read_scores)


def _completions(session: Session, text: Callable[[int], str]) -> Iterator[Visit]:
    read, count = partial(read_continuation, prompt_tokens=0), 4 if session.workload.uses_template else 6
    prompts = list(islice(telling_prompts(session), count))
    for number, prompt in enumerate(prompts, start=1):
        yield (Request("short", str(number), COMPLETION, {"prompt": prompt, **GREEDY}, read),)
    yield (Request("long", "", COMPLETION, {"prompt": f"{text(_LONG)}\n{prompts[0]}", **GREEDY}, read),)
    streamed = {"n_predict": MOST_TOKENS, "ignore_eos": True, "stream": True}
    yield (Request("cancelled", "", COMPLETION, {"prompt": text(MOST_TOKENS), **streamed}, None),)
    if not session.workload.uses_template:
        body = {"prompt": text(_SHORT), **streamed, "n_predict": _REPLY}
        yield (Request("stream", "", COMPLETION, body, _read_stream),)


def _chats(text: Callable[[int], str]) -> Iterator[Visit]:
    def chat(kind: str, label: str, *turns: str, stream: bool = False) -> Request:
        messages = [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(turns)]
        body = {"messages": messages, "max_tokens": _REPLY, "stream": stream, "logprobs": True, "top_logprobs": 10}
        return Request(kind, label, CHAT, body, partial(read_chat, stream=stream))

    turns = (f"Repeat these words: {text(_SHORT)}", "I have noted them.", "Which word came first?")
    yield chat("conversation", "1", turns[0]), chat("conversation", "2", *turns)
    yield (chat("stream", "", f"Write a story with these words: {text(_SHORT)}", stream=True),)
    asked = [{"role": "user", "content": "What is the weather in Oslo?"}]
    yield (Request("tools", "", CHAT, {"messages": asked, "max_tokens": _REPLY, "tools": [_TOOL]}, _read_call),)


def _read_call(text: str) -> None:
    read_completion(text, stream=False)


def _read_form(text: str) -> None:
    with shape_of("a request of the soak"):
        json.loads(text)


def _read_stream(text: str) -> None:
    with shape_of(COMPLETION):
        if json.loads(text.strip().rpartition("\ndata:")[2])["stop"] is not True:
            raise ValueError("the stream broke off")
