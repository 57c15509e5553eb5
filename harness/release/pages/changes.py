"""When a cell began to fail or changed its speed, and what else changed then."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from harness.release.pages.overview import Overview, RunSummary, Speed, short
from harness.release.pages.speed_steps import steps_in
from harness.schema.host import Host

Points = Sequence[tuple[RunSummary, Speed]]
_MOST_POINTS = 200
_COMMIT = re.compile("[0-9a-f]{40}")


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
            gone, come = (
                ", ".join(x for x in one if x not in other) for one, other in ((before, after), (after, before))
            )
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
    return shlex.join(
        ["llama-harness", "bisect", record, "--trust-record", "--good", ends[0][0], "--bad", ends[1][0], *flags]
    )
