"""The requests of the workloads that give no plain reply: embeddings, a ranking, and descriptions of images."""

import base64
import io
import json
import math
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from harness.checks.retrieval import DOCUMENTS, QUERY, TEXTS
from harness.parsers.server_answers import CHAT, RequestError, shape_of
from harness.programs.endpoint import BindingEndpoint, Endpoint
from harness.schema.model import Answers, Description, Results, Token, Workload

_EMBEDDINGS, _RERANK = "/embeddings", "/v1/rerank"
_QUESTION = "What colour and shape is in this picture?"
_TOKENS, _LIKELY = 8, 10


def ask(endpoint: Endpoint, workload: Workload) -> Answers:
    if workload is Workload.VISION:
        first, second = _images()
        return Answers(images=tuple(_describe(endpoint, image) for image in (first, second, first)))
    if workload is Workload.EMBEDDING:
        return Answers(results=Results(rows=tuple(_embed(endpoint, text) for text in TEXTS)))
    return Answers(results=Results(rows=(_rank(endpoint),))) if workload is Workload.RERANK else Answers()


def _embed(endpoint: Endpoint, text: str) -> tuple[float | None, ...]:
    """A model without pooling gives a vector for each token, and only at llama-server's own endpoint."""
    is_binding = isinstance(endpoint, BindingEndpoint)
    answer = endpoint.text(path := "/v1" * is_binding + _EMBEDDINGS, {"input": text}, logged=False)
    with shape_of(path):
        data = json.loads(answer)
        rows = (data["data"] if is_binding else data)[0]["embedding"]
        return _numbers(map(_mean, zip(*rows, strict=True)) if isinstance(rows[0], list) else rows)


def embed_together(endpoint: Endpoint) -> Results | None:
    """Ask as OpenAI's clients do, for all texts at once. Return None if the server pools nothing."""
    try:
        answer = endpoint.text(path := f"/v1{_EMBEDDINGS}", {"input": TEXTS}, logged=False)
    except RequestError as error:
        if error.status == 400 and "pooling" in str(error).lower():
            return None
        raise
    with shape_of(path):
        rows = {each["index"]: each["embedding"] for each in json.loads(answer)["data"]}
        if isinstance(rows[0][0], list):  # from the server of llama-cpp-python
            return None
        return Results(rows=tuple(_numbers(rows[index]) for index in range(len(TEXTS))))


def _mean(values: tuple[Any, ...]) -> float | None:
    return None if None in values else fmean(values)


def _rank(endpoint: Endpoint) -> tuple[float | None, ...]:
    answer = endpoint.text(_RERANK, {"query": QUERY, "documents": DOCUMENTS})
    with shape_of(_RERANK):
        scores = {each["index"]: each["relevance_score"] for each in json.loads(answer)["results"]}
        return _numbers(scores[index] for index in range(len(DOCUMENTS)))


def _numbers(values: Iterable[Any]) -> tuple[float | None, ...]:
    return tuple(None if each is None or not math.isfinite(each) else float(f"{each:.6g}") for each in values)


def _images() -> list[str]:
    """Return a red circle on white and a blue square on black, as data URLs.

    Some projectors enlarge an image and cut it into squares, so a flat one takes a quarter of the time.
    """
    from PIL import Image, ImageDraw

    circle, square = (Image.new("RGB", (448, 112), colour) for colour in ("white", "black"))
    ImageDraw.Draw(circle).ellipse((120, 8, 216, 104), "red")
    ImageDraw.Draw(square).rectangle((128, 16, 208, 96), "blue")
    urls = []
    for image in (circle, square):
        image.save(data := io.BytesIO(), "PNG")
        urls.append(f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}")
    return urls


def _describe(endpoint: Endpoint, image: str) -> Description:
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": _QUESTION}]
    settings = {
        "max_tokens": _TOKENS,
        "temperature": 0,
        "cache_prompt": False,
        "logprobs": True,
        "top_logprobs": _LIKELY,
    }
    answer = endpoint.text(CHAT, {"messages": [{"role": "user", "content": content}], **settings}, logged=False)
    with shape_of(CHAT):
        choice = json.loads(answer)["choices"][0]
        text = choice["message"].get("content") or choice["message"].get("reasoning_content") or ""
        tokens = [
            Token(
                id=each["id"],
                likely={top["id"]: top["logprob"] for top in each["top_logprobs"] if top["logprob"] is not None},
            )
            for each in (choice.get("logprobs") or {}).get("content", ())
        ]
        return Description(text=text.encode(errors="replace").decode().strip(), tokens=tuple(tokens))
