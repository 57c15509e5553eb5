"""How far apart the CPU's numbers and the device's are, as normalised mean squared errors."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.schema.observation import Divergence, Errors

Logits = NDArray[np.float32]
"""A row for each token."""

_ONE_OPERATION = 5e-4
_JUMPS = (10, 3)
"""How many times larger than every earlier error. A smaller jump counts only if there is no large one."""


class Node(NamedTuple):
    """One operation that ran."""

    name: str
    description: str
    sketch: NDArray[np.float64]


def compare(
    reference: Logits, candidate: Logits, scenarios: Sequence[str], parts: Mapping[str, slice]
) -> Iterator[Errors]:
    """Yield the errors of each part in each scenario. `scenarios` names the scenario of each row."""
    errors = {part: row_errors(reference[:, columns], candidate[:, columns]) for part, columns in parts.items()}
    for scenario in dict.fromkeys(scenarios):
        for part, each in errors.items():
            rows = each[np.array(scenarios) == scenario]
            mean, worst = (float(f"{v:.3g}") if np.isfinite(v) else None for v in (rows.mean(), rows.max()))
            yield Errors(scenario=scenario, part=part, rows=len(rows), mean=mean, worst=worst)


def divergence_from(reference: Logits, candidate: Logits) -> tuple[float, float]:
    """Return the mean KL divergence of the rows, and the share of rows with the same likeliest token."""
    width = min(reference.shape[1], candidate.shape[1])  # either side may pad its vocabulary
    total, same = 0.0, 0
    for ours, theirs in zip(reference[:, :width], candidate[:, :width], strict=True):
        with np.errstate(all="ignore"):
            p, q = (
                np.maximum(row - np.logaddexp.reduce(row), -100) for row in (ours.astype(float), theirs.astype(float))
            )
        total, same = total + float(np.exp(p) @ (p - q)), same + int(p.argmax() == q.argmax())
    return max(total / len(reference), 0) if np.isfinite(total) else total, same / len(reference)


def has_no_number(logits: Logits) -> bool:
    """Whether a logit is NaN or +inf. A model may rule out a token with -inf."""
    return not (logits < np.inf).all()


def row_errors(reference: Logits, candidate: Logits) -> NDArray[np.float64]:
    """Return each row's error, or NaN. A row's mean is subtracted first, as it changes no probability."""
    # A model may rule out a token with -inf, but then on both sides.
    allowed = ~(np.isneginf(reference) & np.isneginf(candidate)).all(axis=0)
    ours, theirs = (logits[:, allowed].astype(np.float64) for logits in (reference, candidate))
    with np.errstate(all="ignore"):
        ours, theirs = (logits - logits.sum(axis=1, keepdims=True) / allowed.sum() for logits in (ours, theirs))
        spread = np.square(ours).sum(axis=1)
        # A short row can be near zero by chance, which would make its rounding look large.
        errors: NDArray[np.float64] = np.square(ours - theirs).sum(axis=1) / np.maximum(
            spread, np.nanmedian([*spread, 0])
        )
    return errors


def first_divergence(reference: Iterable[Node], candidate: Iterable[Node]) -> Divergence | None:
    """Return the first operation whose error is past a product's tolerance, and far above every error before it."""
    errors = list(_node_errors(reference, candidate))
    for jump in _JUMPS:
        before = 0.0
        for node, error in errors:
            if not error <= max(_ONE_OPERATION, jump * before):
                size = error if np.isfinite(error) else None
                return Divergence(tensor=node.name, operation=node.description, error=size)
            before = max(before, error)
    return None


def _node_errors(reference: Iterable[Node], candidate: Iterable[Node]) -> Iterator[tuple[Node, float]]:
    ours = dict(_numbered(reference))
    for key, node in _numbered(candidate):
        if key in ours and np.isfinite(expected := ours[key].sketch).all():
            yield node, float(np.square(node.sketch - expected).sum() / max(np.square(expected).sum(), 1e-30))


def _numbered(nodes: Iterable[Node]) -> Iterator[tuple[tuple[str, str, int], Node]]:
    """Give each node a key that it has on both sides, even if a backend has put its graph in another order."""
    seen: Counter[tuple[str, str]] = Counter()
    for node in nodes:
        key = node.name, node.description
        seen[key] += 1
        yield (*key, seen[key]), node
