"""What a soak's series shows: memory that keeps growing, and a lasting loss of speed."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.schema.soak import Sample

MIB = 2**20
LONGER = "soak for longer"

# The prompts are a fixed set, so the prompt cache and the buffers have most of their size after these rounds.
_WARM_ROUNDS = 2
_PARTS, _FEWEST_SAMPLES = 4, 8
_LEAST_GROWTH, _LEAST_LEAK = 32 * MIB, 4096
_MUST_SHOW = MIB / 2
"""A pass needs so many requests that a leak of this much for each would have shown."""

_SLOWER, _LEAST_LOSS_MS, _FEWEST_TIMES = 1.5, 20, 3
_BRIEFEST_LOSS, LASTING = 10, 120
_MORE_LOAD = 0.5


class _Growth(NamedTuple):
    """From the lowest reading in one quarter of some samples to the lowest in the next."""

    steps: list[tuple[int, int]]
    """Bytes and requests."""
    noise: int
    """The most that a healthy server may grow by chance, going by how far its memory has also fallen."""

    @property
    def bytes(self) -> int:
        return sum(size for size, _ in self.steps)

    @property
    def requests(self) -> int:
        return max(1, sum(count for _, count in self.steps))

    @property
    def is_large(self) -> bool:
        return self.bytes > max(self.noise, _LEAST_LEAK * self.requests)

    @property
    def is_steady(self) -> bool:
        """A buffer that is first touched late makes one step, and a cache that fills makes ever smaller ones."""
        return all(size > count * self.bytes / self.requests / 2 for size, count in self.steps)


def _growth(points: Sequence[tuple[int, int]]) -> _Growth:
    """Each point has bytes and requests."""
    parts = [points[len(points) * index // _PARTS : len(points) * (index + 1) // _PARTS] for index in range(_PARTS)]
    floors = [(min(part)[0], part[0][1]) for part in parts]
    sizes = [size for size, _ in points]
    fall = max(peak - size for peak, size in zip(accumulate(sizes, max), sizes, strict=True))
    return _Growth([(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(floors)], max(_LEAST_GROWTH, 2 * fall))


def judge_memory(name: str, series: Sequence[Sample], field: str) -> Outcome:
    """Look at the last three quarters, and at ever shorter ends of them for a leak that began late."""
    seen = [each for each in series if getattr(each, field) is not None]
    warm = seen[max(_WARM_ROUNDS, len(seen) // 4) :]
    if len(warm) < _FEWEST_SAMPLES:
        least = _WARM_ROUNDS + _FEWEST_SAMPLES
        return undecided(name, f"a leak takes at least {least} rounds to show, not {len(seen)}: {LONGER}")
    points = [(getattr(each, field), each.requests) for each in warm]
    ends = [_growth(points[-(len(points) >> half) :]) for half in range((len(points) // _FEWEST_SAMPLES).bit_length())]
    whole, now = ends[0], f"{points[-1][0] / MIB:,.0f} MiB"
    if leak := next((each for each in ends if each.is_large and each.is_steady), None):
        rate = f"{leak.bytes / leak.requests / MIB:.3g} MiB for each request"
        summary = f"memory grows steadily, by {rate}, and has reached {now} after {points[-1][1]} requests"
        if any(each.is_shared for each in warm):
            return undecided(name, f"{summary}; other people's prompts may be filling the cache: soak it alone")
        hint = "The prompts repeat, so the prompt cache does not explain it. Try another commit, or fewer settings."
        return failed(name, "allocation", summary, hint)
    if whole.is_large and whole.steps[-1][0] > whole.noise / len(whole.steps):
        return undecided(name, f"memory has grown unevenly to {now}, and has not levelled off: {LONGER}")
    if (least_seen := max(_LEAST_LEAK, whole.noise / whole.requests)) > _MUST_SHOW:
        return undecided(name, f"a leak of {least_seen / MIB:.1f} MiB for each request would not have shown: {LONGER}")
    return passed(name, f"level at {now}; a leak of over {least_seen / 1024:.0f} KiB for each request would have shown")


def judge_speed(name: str, series: Sequence[Sample], cores: int) -> Outcome:
    """Other work only ever slows a request, so the best time at the end is held against a usual time at the start."""
    if len(series) < 2 * _FEWEST_TIMES:
        return undecided(name, f"a loss of speed takes {2 * _FEWEST_TIMES} rounds to show, not {len(series)}: {LONGER}")
    count = max(_FEWEST_TIMES, len(series) // 3)
    recent = sum(each.seconds >= series[-1].seconds - LASTING for each in series[-count:])
    early, late = series[:count], series[-max(_FEWEST_TIMES, recent) :]
    before, after = median(each.alone_ms for each in early), min(each.alone_ms for each in late)
    times = f"one request took {before:,.0f} ms at first, and {after:,.0f} ms at best in the last {len(late)} samples"
    if after <= max(_SLOWER * before, before + _LEAST_LOSS_MS):
        return passed(name, times)
    if why := _other_cause(early, late, cores):
        return undecided(name, f"{times}, but {why}")
    hint = "Look at the series for when it began. Rule out heat and other users of the GPU, then try another commit."
    return failed(name, "performance", f"the server has slowed down: {times}", hint)


def _other_cause(early: Sequence[Sample], late: Sequence[Sample], cores: int) -> str | None:
    alone = [each for each in late if not each.is_shared]
    if late[-1].seconds - late[0].seconds < _BRIEFEST_LOSS:
        return f"that may not last: {LONGER}"
    if len(alone) < max(_FEWEST_TIMES, len(late) / 2):
        return "it may have been serving other people: soak it alone"
    if any(each.other_load is None for each in alone):
        return "the load of its host cannot be seen from here: soak it from that host"
    # On a full host the load cannot rise, however many more programs are waiting.
    most = min(median(each.other_load or 0 for each in early) + _MORE_LOAD, cores / 2)
    if sum((each.other_load or 0) < most for each in alone) < max(_FEWEST_TIMES, len(late) / 2):
        return "other programs kept the host busy: soak it on a quiet one"
    return None


def thinned(series: Sequence[Sample], most: int) -> tuple[Sample, ...]:
    """Keep a growing series to `most` samples, by joining the two neighbours that stand for the fewest rounds."""
    if len(series) <= most:
        return tuple(series)
    at = min(range(len(series) - 1), key=lambda index: series[index].rounds + series[index + 1].rounds)
    a, b = series[at : at + 2]
    joined = {
        "rounds": a.rounds + b.rounds,
        "slowest_ms": max(a.slowest_ms, b.slowest_ms),
        "is_shared": a.is_shared or b.is_shared,
    }
    return (*series[:at], b.model_copy(update=joined), *series[at + 2 :])
