"""The answers that a soak reads: a chat's tokens, and vectors. They are untrusted."""

import json
import math
import re
from typing import Any

from pydantic import FiniteFloat, TypeAdapter

from harness.parsers.server_answers import CHAT, read_completion, shape_of
from harness.schema.server import Choice, Continuation

EMBEDDINGS, RERANK = "/embeddings", "/v1/rerank"


def read_chat(text: str, stream: bool) -> Continuation:
    """A stream's chunk has the probabilities of its last token at most, so only a plain reply gives all tokens."""
    said = read_completion(text, stream)
    with shape_of(CHAT):
        events = re.findall(r"^data: ?(\{[^\r\n]*)", text, re.MULTILINE) if stream else [text]
        parts = (choice.get("logprobs") or {} for event in events for choice in json.loads(event)["choices"])
        choices = tuple(_choice(each) for part in parts for each in part.get("content") or ())
        return Continuation(text=said.thinking + said.text, choices=choices[:1] if stream else choices, cached=0)


def _choice(token: Any) -> Choice:
    listed = (each for each in token["top_logprobs"] if each["logprob"] is not None)
    likely = {each["id"]: round(math.exp(max(-99, min(0, each["logprob"]))), 4) for each in listed}
    return Choice(token=token["id"], likely=likely)


def read_embedding(text: str) -> tuple[float, ...]:
    """Without pooling there is a vector for each token, and the last has seen all the others."""
    with shape_of(EMBEDDINGS):
        rows = json.loads(text)[0]["embedding"]
        return _numbers(rows[-1] if isinstance(rows[0], list) else rows)


def read_scores(text: str) -> tuple[float, ...]:
    with shape_of(RERANK):
        scores = {each["index"]: each["relevance_score"] for each in json.loads(text)["results"]}
        return _numbers([scores[index] for index in range(max(1, len(scores)))])


def _numbers(values: object) -> tuple[float, ...]:
    if not (numbers := TypeAdapter(tuple[FiniteFloat, ...]).validate_python(values)):
        raise ValueError("no numbers")
    return tuple(float(f"{each:.5g}") for each in numbers)
