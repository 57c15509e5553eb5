"""Whether one side is faster than another, from rounds in which each ran in a process of its own."""

import math
import statistics
from collections.abc import Sequence
from itertools import accumulate, combinations_with_replacement

from harness.schema.speed import Change, Ratio, Row, SpeedTest

_RISK = 0.05


def ratio_of(work: SpeedTest, a: Sequence[float], b: Sequence[float], threshold: float, tests: int = 1) -> Ratio:
    """Hodges and Lehmann's estimate and Wilcoxon's interval, which one disturbed round cannot drag far.

    The risk of 5% is shared among the `tests` that are judged together.
    """
    logs = [math.log(second / first) for first, second in zip(a, b, strict=True)]
    means = sorted(math.exp((x + y) / 2) for x, y in combinations_with_replacement(logs, 2))
    ratio, rank = statistics.median(means), _critical_rank(len(logs), _RISK / tests)
    interval = (means[rank - 1], means[-rank]) if rank else None
    change = _change(ratio, *interval, threshold) if interval else "inconclusive"
    workload = work.model_dump(include=set(SpeedTest.model_fields))
    return Ratio(**workload, a=tuple(a), b=tuple(b), ratio=ratio, interval=interval, change=change)


def ratios_of(rows: Sequence[Row], threshold: float, looks: int) -> tuple[Ratio, ...]:
    """Return B's speed over A's for each speed test in the rows."""
    tests = {row.label: row for row in rows}
    return tuple(
        ratio_of(test, speeds_of(own, "A"), speeds_of(own, "B"), threshold, len(tests) * looks)
        for label, test in tests.items()
        if (own := [row for row in rows if row.label == label])
    )


def speeds_of(rows: Sequence[Row], side: str) -> list[float]:
    return [row.tokens_per_second for row in rows if row.tokens_per_second and row.varied.get("side") == side]


def fewest_rounds(tests: int = 1) -> int:
    """With fewer, even a side that wins every round is not beyond chance."""
    return math.ceil(math.log2(2 * tests / _RISK))


def _critical_rank(count: int, risk: float) -> int:
    """How many of the lowest signed-rank sums together have at most half the risk."""
    ways = [1]
    for rank in range(1, count + 1):
        ways = [without + with_it for without, with_it in zip(ways + [0] * rank, [0] * rank + ways, strict=True)]
    return sum(total <= 2**count * risk / 2 for total in accumulate(ways))


def _change(ratio: float, low: float, high: float, threshold: float) -> Change:
    if low > 1 and ratio > 1 + threshold:
        return "faster"
    if high < 1 and ratio < 1 - threshold:
        return "slower"
    return "no change" if 1 - threshold <= low and high <= 1 + threshold else "inconclusive"


def needs_another_look(ratios: Sequence[Ratio]) -> bool:
    changes = {each.change for each in ratios}
    return "inconclusive" in changes and "slower" not in changes
