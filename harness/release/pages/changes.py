"""When a cell began to fail or changed its speed, and what else changed then."""

import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.release.pages.overview import Overview, RunSummary, Speed, short
from harness.schema.build import Host

Points = Sequence[tuple[RunSummary, Speed]]
_MOST_POINTS = 200
_COMMIT = re.compile("[0-9a-f]{40}")
_SHORTEST = 3
"""A speed must last for this many runs to count as a level."""
_MOST_STEPS = 6
_SMALLEST = 0.03
_LEAST_NOISE = 0.003
_PENALTY = 4.0
"""Beside 2 ln(n), as in Schwarz's criterion. It keeps false alarms under 1 in 20 histories."""
_OUTLIER = 4.0


@dataclass(frozen=True)
class Regression:
    last_pass: RunSummary
    first_failure: RunSummary
    """The first with today's cause."""
    other_classes: tuple[str, ...]
    """Those of the failures between the two."""

    @property
    def command(self) -> str:
        return bisect_command(self.last_pass, self.first_failure)

    def describe(self) -> str:
        changed = what_changed(self.last_pass, self.first_failure)
        passed, failed = (f"{each.started:%Y-%m-%d}" for each in (self.last_pass, self.first_failure))
        between = f" Before that it failed as {', '.join(self.other_classes)}." if self.other_classes else ""
        return f"It last passed on {passed}, and first failed in this way on {failed}.{between} {changed}"


@dataclass(frozen=True)
class SpeedStep:
    index: int
    last_before: RunSummary
    first_after: RunSummary
    before: float
    after: float

    @property
    def command(self) -> str:
        return bisect_command(self.last_before, self.first_after, "--on", "speed") if self.after < self.before else ""

    def describe(self) -> str:
        change = self.after / self.before - 1
        return (
            f"{abs(change):.0%} {'faster' if change > 0 else 'slower'} from {self.first_after.started:%Y-%m-%d}: "
            f"{self.before:,.1f} to {self.after:,.1f} tokens/s. {what_changed(self.last_before, self.first_after)}"
        )


@dataclass(frozen=True)
class Series:
    points: Points

    @property
    def title(self) -> str:
        run, speed = self.points[-1]
        return f"{run.cell_id}, {speed.title}" if run.cell_id else speed.title

    @cached_property
    def steps(self) -> list[SpeedStep]:
        runs = [run for run, _ in self.points]
        found = steps_in([speed.tokens_per_second for _, speed in self.points])
        return [SpeedStep(at, runs[at - 1], runs[at], before, after) for at, before, after in found]


def series_of(overview: Overview) -> list[Series]:
    """Return the series of at least two runs. Those with a step come first."""
    found = [Series(points[-_MOST_POINTS:]) for points in overview.speeds() if len(points) > 1]
    return sorted(found, key=lambda series: (not series.steps, series.title))


def last_pass_before(run: RunSummary, overview: Overview) -> RunSummary | None:
    history = overview.histories.get(run.history, ()) if run.is_graded else ()
    passes = (each for each in reversed(history) if each.status == "pass" and each.kind == "verify")
    return next((each for each in passes if each.started < run.started), None)


def regression_of(run: RunSummary, overview: Overview) -> Regression | None:
    if run.status != "fail" or (last := last_pass_before(run, overview)) is None:
        return None
    since = [each for each in overview.histories[run.history] if each.started > last.started and each.status == "fail"]
    causes = [_cause(each) for each in since]
    first = causes.index(_cause(run))
    return Regression(last, since[first], tuple(dict.fromkeys(class_ for class_, _ in causes[:first])))


def _cause(run: RunSummary) -> tuple[str, str]:
    failure = run.record.failure
    return (failure.class_, failure.stage) if failure else ("", "")


def what_changed(old: RunSummary, new: RunSummary) -> str:
    changes = dict(_changes(old, new))
    changed = "; ".join(f"the {name}, {how}" for name, how in changes.items())
    same = ", ".join(name for name in ("commit", "driver", "host") if name not in changes)
    return " ".join([*[f"Changed: {changed}."] * bool(changed), *[f"Unchanged: {same}."] * bool(same)])


def _changes(old: RunSummary, new: RunSummary) -> Iterator[tuple[str, str]]:
    if old.commit != new.commit:
        yield "commit", f"{short(old.commit)}..{short(new.commit)}"
    a, b = old.record, new.record
    pairs = {"driver": (a.host.drivers, b.host.drivers), "host": (_machine(a.host), _machine(b.host))}
    for name, (before, after) in pairs.items():
        if before != after:
            gone = ", ".join(each for each in before if each not in after)
            come = ", ".join(each for each in after if each not in before)
            yield name, f"from {gone or 'none'} to {come or 'none'}"
    if a.model and b.model and a.model.sha256 != b.model.sha256:
        yield "model", f"now {b.model.sha256[:12]}"


def _machine(host: Host) -> list[str]:
    return [host.cpu, f"{host.usable_cores} cores", host.os, f"kernel {host.kernel}", *(gpu.name for gpu in host.gpus)]


def bisect_command(good: RunSummary, bad: RunSummary, *flags: str) -> str:
    """Return nothing unless there are commits to search. The bad run's record is the recipe, with all its settings."""
    ends, recipe = [_COMMIT.match(each.commit) for each in (good, bad)], bad.record.recipe
    if not (ends[0] and ends[1] and recipe) or ends[0][0] == ends[1][0] or recipe.artifact or recipe.build.wheel:
        return ""
    if (failure := bad.record.failure) and failure.stage in ("model", "source"):
        return ""
    record = os.path.join(os.curdir, os.path.relpath(bad.stored.path))  # noqa: PTH118
    span = ["--good", ends[0][0], "--bad", ends[1][0]]
    return shlex.join(["llama-harness", "bisect", record, "--trust-record", *span, *flags])


class Step(NamedTuple):
    start: int
    """The index of the first run at the new level."""
    before: float
    after: float


def steps_in(speeds: Sequence[float]) -> list[Step]:
    """Return the lasting steps. Binary segmentation places them, and a penalty decides how many are real."""
    if len(speeds) < 2 * _SHORTEST:
        return []
    logs = _without_outliers(np.log(speeds))
    choices = [[len(logs)]]
    while len(choices) <= min(_MOST_STEPS, len(logs) // (2 * _SHORTEST)) and (cut := _best_cut(logs, choices[-1])):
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
        cuts = range(_SHORTEST, size - _SHORTEST + 1)
        gains += [(sums[n - 1] ** 2 * size / (n * (size - n)), start + n) for n in cuts]
    return max(gains)[1]


def _without_outliers(logs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Replace a disturbed night by the median of the runs around it."""
    windows = np.lib.stride_tricks.sliding_window_view(logs, 2 * _SHORTEST - 1)
    medians = np.pad(np.median(windows, axis=1), _SHORTEST - 1, mode="edge")
    noise = max(1.05 * float(np.median(np.abs(np.diff(logs)))), _LEAST_NOISE)
    return np.where(np.abs(logs - medians) > _OUTLIER * noise, medians, logs)


def _cost(logs: NDArray[np.float64], ends: Sequence[int]) -> float:
    count, steps = len(logs), len(ends) - 1
    variance = sum(part.var() * len(part) for part in np.split(logs, ends[:-1])) / count
    # A short series estimates its own noise badly, and so pays more for a step.
    penalty = (2 * math.log(count) + _PENALTY) * (1 + 2 / count)
    return count * math.log(variance + _LEAST_NOISE**2) + steps * penalty
