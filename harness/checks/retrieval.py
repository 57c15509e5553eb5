"""The fixed texts for embedding models and rerankers, and how alike two sets of their results are."""

import math
from collections.abc import Sequence
from itertools import combinations

QUERY = "How long should I boil an egg?"
DOCUMENTS = (
    "Boil an egg for six minutes if you want a soft yolk, and for ten if you want a hard one.",
    "Eggs keep for about a month in the fridge.",
    "Bring the water to a boil, add the pasta and cook it for nine minutes.",
    "A hen lays an egg almost every day.",
    "Fry the onions slowly in butter until they turn golden.",
    "The night train to Vienna leaves from platform four.",
    "Interest rates rose again in the third quarter.",
    "To cook a soft egg, lower it into simmering water and wait a few minutes.",
)
TEXTS = (QUERY, *DOCUMENTS)

Vector = Sequence[float]

_CLEAR_GAP = 0.1


def cosine(a: Vector, b: Vector) -> float:
    size = math.hypot(*a) * math.hypot(*b)
    return sum(x * y for x, y in zip(a, b, strict=True)) / size if size else 0


def centred(values: Vector) -> list[float]:
    mean = sum(values) / len(values)
    return [each - mean for each in values]


def similarities(embeddings: Sequence[Vector]) -> list[float]:
    """Return each document's similarity to the query."""
    return [cosine(embeddings[0], each) for each in embeddings[1:]]


def rank_order(reference: Vector, found: Vector) -> float:
    """Return the share of pairs that both put in the same order. Pairs that the reference nearly ties are left out."""
    least = _CLEAR_GAP * (max(reference) - min(reference))
    pairs = [(i, j) for i, j in combinations(range(len(reference)), 2) if abs(reference[i] - reference[j]) >= least]
    return sum((reference[i] - reference[j]) * (found[i] - found[j]) > 0 for i, j in pairs) / len(pairs)
