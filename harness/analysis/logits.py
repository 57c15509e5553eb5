"""How far apart two sets of logits are."""

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
"""A row for each token."""


def distance(reference: Logits, candidate: Logits) -> float | None:
    """Return the normalised mean squared error. Each row's mean is subtracted first, as it changes no probability."""
    # A model may rule out a token with -inf, but then on both sides.
    allowed = ~(np.isneginf(reference) & np.isneginf(candidate)).all(axis=0)
    ours, theirs = (logits[:, allowed].astype(np.float64) for logits in (reference, candidate))
    if not (ours.size and np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return None
    ours, theirs = (logits - logits.mean(axis=1, keepdims=True) for logits in (ours, theirs))
    spread = np.square(ours).sum(axis=1)
    return float(np.mean(np.square(ours - theirs).sum(axis=1) / spread)) if spread.all() else None
