"""The third witness: the device's logits against the CPU's."""

import numpy as np
from numpy.typing import NDArray

from harness.checks.outcome import Outcome, confirmed, contradicted
from harness.schema.base import Frozen

NAME = "arithmetic"

Logits = NDArray[np.float32]
"""A row for each token."""


class Distances(Frozen):
    """From the CPU's logits, by phase. Null stands for logits that are not all finite numbers."""

    tokens: int
    phases: dict[str, float | None]


def distance(reference: Logits, candidate: Logits) -> float | None:
    """The normalised mean squared error. Each row's mean is taken off first, for it changes no probability."""
    # A model may rule out a token with -inf, but then on both sides.
    allowed = ~(np.isneginf(reference) & np.isneginf(candidate)).all(axis=0)
    ours, theirs = (logits[:, allowed].astype(np.float64) for logits in (reference, candidate))
    if not (ours.size and np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return None
    ours, theirs = (logits - logits.mean(axis=1, keepdims=True) for logits in (ours, theirs))
    spread = np.square(ours).sum(axis=1)
    return float(np.mean(np.square(ours - theirs).sum(axis=1) / spread)) if spread.all() else None


def judge_arithmetic(distances: Distances, tolerance: float) -> Outcome:
    hint = "Try another driver or commit, and witnesses.backend_ops to find the kernel."
    for phase, error in distances.phases.items():
        if error is None:
            return contradicted(NAME, "output", f"the {phase} logits hold NaN or infinity, or are all equal", hint)
        if error > tolerance:
            summary = (
                f"the device's {phase} logits differ from the CPU's by {error:.2g}; the tolerance is {tolerance:g}"
            )
            return contradicted(NAME, "output", summary, hint)
    errors = " and ".join(f"{error:.2g} in {phase}" for phase, error in distances.phases.items())
    return confirmed(
        NAME, f"over {distances.tokens} tokens, the logits differ by {errors}; the tolerance is {tolerance:g}"
    )
