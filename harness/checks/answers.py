"""Whether a model's embeddings, scores or descriptions of images are numbers, and depend on what it was given."""

import math
from collections.abc import Sequence
from itertools import combinations

from harness.checks import retrieval
from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.schema.model import Description, Results, Workload

VISION = "vision"

_SAME_DIRECTION = 0.99999
_LEAST_CHANGE, _ABOVE_NOISE = 0.01, 5
_BROKEN = "Name the original weights in model.original, and add --deep, to find what is wrong with the file."


def judge_results(name: str, results: Results | None, workload: Workload) -> Outcome:
    if not (results and results.rows and all(results.rows)):
        return undecided(name, f"the {workload} requests gave no results")
    rows = [[each for each in row if each is not None] for row in results.rows]
    if list(map(len, rows)) != [len(results.rows[0])] * len(rows):
        return failed(name, "output", f"the {workload} results hold NaN or infinity", "Try a wider type, such as BF16.")
    return _judge_scores(name, rows[0]) if workload is Workload.RERANK else _judge_embeddings(name, rows)


def _judge_embeddings(name: str, rows: Sequence[Sequence[float]]) -> Outcome:
    if not all(map(any, rows)) or any(retrieval.cosine(a, b) > _SAME_DIRECTION for a, b in combinations(rows, 2)):
        return failed(name, "output", "the embeddings are zero, or the same for different texts", _BROKEN)
    return passed(name, f"{len(rows)} texts gave different embeddings of {len(rows[0])} dimensions")


def _judge_scores(name: str, scores: Sequence[float]) -> Outcome:
    # For a model without a classifier, llama.cpp reads numbers near zero that mean nothing.
    if max(scores) - min(scores) <= 1e-6 * max(1, *map(abs, scores)):
        return failed(
            name, "output", "every document got the same score", f"The GGUF may lack its classifier. {_BROKEN}"
        )
    return passed(name, f"{len(scores)} documents got scores from {min(scores):.3g} to {max(scores):.3g}")


def judge_images(name: str, images: Sequence[Description]) -> Outcome:
    """The same image twice shows how much the outputs move by themselves."""
    if len(images) < 3 or not all(each.tokens for each in images):
        return undecided(name, "the server gave no probabilities for its replies to the images")
    first, second, again = images
    if _distance(first, second) <= max(_LEAST_CHANGE, _ABOVE_NOISE * _distance(first, again)):
        hint = (
            "Use the projector that was converted with this model, and a chat template that keeps the image's marker."
        )
        return failed(name, "output", "the outputs do not depend on the image", hint)
    return passed(
        name,
        f"the outputs depend on the image: {first.text!r:.50} for a red circle, {second.text!r:.50} for a blue square",
    )


def _distance(one: Description, other: Description) -> float:
    """Return the largest change in a likely token's log-probability, up to where the replies part."""
    largest = 0.0
    for a, b in zip(one.tokens, other.tokens, strict=False):
        shared = a.likely.keys() & b.likely.keys()
        largest = (
            max([largest, *(abs(a.likely[each] - b.likely[each]) for each in shared)])
            if shared or not a.likely
            else math.inf
        )
        if a.id != b.id:
            break
    return largest
