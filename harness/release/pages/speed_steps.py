"""Lasting steps in a series of speeds. Binary segmentation places them, and a penalty decides how many are real."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SHORTEST = 3
"""A speed must last for this many runs to count as a level."""
_MOST_STEPS = 6
_SMALLEST = 0.03
_LEAST_NOISE = 0.003
_PENALTY = 4.0
"""Beside 2 ln(n), as in Schwarz's criterion. It keeps false alarms under 1 in 20 histories."""
_OUTLIER = 4.0


class Step(NamedTuple):
    start: int
    """The index of the first run at the new level."""
    before: float
    after: float


def steps_in(speeds: Sequence[float]) -> list[Step]:
    if len(speeds) < 2 * SHORTEST:
        return []
    logs = _without_outliers(np.log(speeds))
    choices = [[len(logs)]]
    while len(choices) <= min(_MOST_STEPS, len(logs) // (2 * SHORTEST)) and (cut := _best_cut(logs, choices[-1])):
        choices.append(sorted([*choices[-1], cut]))
    ends = min(choices, key=lambda each: _cost(logs, each))
    levels = [math.exp(part.mean()) for part in np.split(logs, ends[:-1])]
    steps = (Step(int(end), *pair) for end, pair in zip(ends, pairwise(levels), strict=False))
    return [each for each in steps if abs(each.after / each.before - 1) >= _SMALLEST]


def _best_cut(logs: NDArray[np.float64], ends: Sequence[int]) -> int:
    """Return where one more step lowers the squared error most, or 0 if no level is long enough to be cut."""
    gains = [(0.0, 0)]
    for start, end in pairwise([0, *ends]):
        part = logs[start:end]
        sums, size = np.cumsum(part - part.mean()), len(part)
        gains += [(sums[n - 1] ** 2 * size / (n * (size - n)), start + n) for n in range(SHORTEST, size - SHORTEST + 1)]
    return max(gains)[1]


def _without_outliers(logs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Replace a disturbed night by the median of the runs around it."""
    windows = np.lib.stride_tricks.sliding_window_view(logs, 2 * SHORTEST - 1)
    medians = np.pad(np.median(windows, axis=1), SHORTEST - 1, mode="edge")
    noise = max(1.05 * float(np.median(np.abs(np.diff(logs)))), _LEAST_NOISE)
    return np.where(np.abs(logs - medians) > _OUTLIER * noise, medians, logs)


def _cost(logs: NDArray[np.float64], ends: Sequence[int]) -> float:
    count, steps = len(logs), len(ends) - 1
    variance = sum(part.var() * len(part) for part in np.split(logs, ends[:-1])) / count
    # A short series estimates its own noise badly, and so pays more for a step.
    penalty = (2 * math.log(count) + _PENALTY) * (1 + 2 / count)
    return count * math.log(variance + _LEAST_NOISE**2) + steps * penalty
