"""The search for the best settings: one setting at a time, then a race among the leaders."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

Point = dict[str, str]
_PASSES = 3
_HOPELESS = 0.85
_RACERS, _MOST_TRIALS = 4, 12
_NEGLIGIBLE = 0.02


def most_that_fit(total: int, fits: Callable[[int], bool]) -> int | None:
    """The largest count up to `total` that fits, if any does."""
    if fits(total):
        return total
    low, high = -1, total
    while high - low > 1:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low if low >= 0 else None


@dataclass
class Search:
    measure: Callable[[Point], float | None]
    """None for a trial that gave no speed."""
    has_time: Callable[[], bool]
    speeds: dict[tuple[tuple[str, str], ...], list[float]] = field(default_factory=dict)
    given_up: set[tuple[str, str]] = field(default_factory=set)
    """Values that were so slow that no other setting will mend it."""

    def run(self, start: Point, axes: Mapping[str, Sequence[str]]) -> list[Point]:
        """The points that gave a speed, the best first. Each axis lists its values from the lowest."""
        best = start
        self._speed(start)
        for _ in range(_PASSES):
            before = best
            for name, values in axes.items():
                best = self._along(best, name, values)
            if best == before:
                break
        self._race()
        return self._ranked()

    def _race(self) -> None:
        """The leader of single trials is partly the luckiest, so those that could still beat it are measured again."""
        while self.has_time() and len(racers := self._racers()) > 1:
            point = min(racers, key=self._trials)
            if self._trials(point) >= _MOST_TRIALS:
                break
            self._try(point)

    def _racers(self) -> list[Point]:
        ranked = self._ranked()[:_RACERS]
        noise = self._noise()

        def could_win(point: Point) -> bool:
            doubt = 3 * noise * math.sqrt(1 / self._trials(point) + 1 / self._trials(ranked[0]))
            return self._speed(point) * (1 + doubt) > self._speed(ranked[0]) * (1 + _NEGLIGIBLE)

        return [*ranked[:1], *filter(could_win, ranked[1:])]

    def _noise(self) -> float:
        """How far a point's trials scatter, as a share of its speed. It is taken to be large until a few repeat."""
        repeated = [found for found in self.speeds.values() if len(found) > 1 and all(found)]
        weights = [len(found) - 1 for found in repeated]
        if sum(weights) <= _RACERS:
            return 1 - _HOPELESS
        squares = [statistics.variance(found) / statistics.fmean(found) ** 2 for found in repeated]
        return math.sqrt(statistics.fmean(squares, weights))

    def _along(self, start: Point, name: str, values: Sequence[str]) -> Point:
        """Walk away from the start in both directions, for as long as that has not become hopeless."""
        at = values.index(start[name]) if start.get(name) in values else None
        best = start
        for way in (values[:at][::-1], values[at + 1 :]) if at is not None else [[value] for value in values]:
            for value in way:
                if (name, value) in self.given_up:
                    break
                point = {**start, name: value}
                best = max(best, point, key=self._speed)
                if 0 < self._speed(point) < _HOPELESS**2 * self._speed(best):
                    self.given_up.add((name, value))
                if self._speed(point) < _HOPELESS * self._speed(best):
                    break
        return best

    def _speed(self, point: Point) -> float:
        """The mean of the faster half of its trials, since a disturbance only ever slows one. 0 if any failed."""
        if _key(point) not in self.speeds:
            self._try(point)
        found = sorted(self.speeds.get(_key(point), [0]))
        return statistics.fmean(found[len(found) // 2 :]) if all(found) else 0

    def _trials(self, point: Point) -> int:
        return len(self.speeds[_key(point)])

    def _try(self, point: Point) -> None:
        if self.has_time():
            speed = self.measure(point) or 0
            self.speeds.setdefault(_key(point), []).append(speed)

    def _ranked(self) -> list[Point]:
        return sorted((dict(key) for key, found in self.speeds.items() if all(found)), key=self._speed, reverse=True)


def _key(point: Point) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(point.items()))
