"""The first commit at which a recipe fails. Each step is an attempt with a record of its own."""

import hashlib
import json
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from harness.analysis.bisection import answer_to, is_no_slower, is_the_hosts_fault, next_to_try, question_of, suspects
from harness.builds.history import History, clone_for, history_between
from harness.checks.outcome import Outcome, passed, undecided
from harness.commands.bench import note_unused
from harness.commands.compare import CompareSettings, Side, check_prerequisites, compare_sides, verified
from harness.commands.verify import build_only, verify
from harness.errors import PrerequisiteError
from harness.recipe.server_inputs import ServerInputs
from harness.records.recorder import Attempt
from harness.reports import csv_files
from harness.schema.bench_settings import BenchSettings
from harness.schema.recipe import CANARY, Pin, Recipe
from harness.schema.record import Record
from harness.schema.speed import Bisection, BisectStep, Question
from harness.system import cache, files

NAME = "bisect"


@dataclass(frozen=True)
class Range:
    place: str
    good: str
    bad: str
    question: Question | None
    """Null to take it from how the bad commit fails."""


class _NoBaselineError(Exception):
    """The good end gives no speed, which says nothing of the commit that it was to be compared with."""


def bisect(attempt: Attempt, asked: Range, inputs: ServerInputs, rules: CompareSettings) -> None:
    bench = attempt.recipe.bench
    assert bench
    note_unused(attempt)
    with ExitStack() as held:
        held.enter_context(cache.using(clone_for(asked.place)))
        history = history_between(asked.place, asked.good, asked.bad, attempt)
        good, *_, bad = history.subjects
        state = Bisection(good=good, bad=bad, question=asked.question, threshold=rules.threshold)
        saved = _state_file(attempt, state, rules)
        with suppress(FileNotFoundError, ValidationError):
            state = Bisection.model_validate_json(saved.read_bytes())
            attempt.notice(f"Going on after the {len(state.steps)} steps of a bisection that was stopped.")
        try:
            attempt.add([_Bisector(attempt, history, state, saved, bench, inputs, rules, held).run()])
        except _NoBaselineError as error:
            attempt.add([undecided(NAME, f"--good {good[:12]} cannot be measured: {error}")])
            return
    saved.unlink(missing_ok=True)


def _state_file(attempt: Attempt, state: Bisection, rules: CompareSettings) -> Path:
    parts = (state, attempt.recipe, attempt.record.host)
    path = attempt.recipe.model.path
    model = files.signature(Path(path)) if path and path != CANARY else None
    key = json.dumps([[part.model_dump(mode="json") for part in parts], repr(rules), model, str(attempt.folder.parent)])
    return cache.folder("histories") / f"steps-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


@dataclass
class _Bisector:
    attempt: Attempt
    history: History
    state: Bisection
    saved: Path
    bench: BenchSettings
    inputs: ServerInputs
    rules: CompareSettings
    held: ExitStack
    _baseline: list[Side] = field(default_factory=list)

    def run(self) -> Outcome:
        self._keep()
        for commit, wanted in ((self.state.bad, "bad"), (self.state.good, "good")):
            step = next((each for each in self.state.steps if each.commit == commit), None) or self._step(commit)
            if step.answer != wanted:
                on = f" on {self.state.question}" if self.state.question else ""
                return undecided(NAME, f"--{wanted} {commit[:12]} is not {wanted}{on}: {step.detail}")
        with self.attempt.step(f"Bisecting {len(self.history.subjects) - 1} commits") as advance:
            while True:
                answers = {step.commit: step.answer for step in self.state.steps}
                left = suspects(list(self.history.subjects), answers)
                if not (middle := next_to_try(left, answers)):
                    break
                advance(len(answers) - 2, len(answers) - 2 + (len(left) - 1).bit_length())
                self._step(middle)
        self._keep(first_bad=tuple(left))
        if len(left) > 1:
            return undecided(NAME, f"skipped commits hide the first bad one among {', '.join(c[:12] for c in left)}")
        return passed(NAME, f"the first bad commit is {left[0]}: {self.history.subjects[left[0]]}")

    def _step(self, commit: str) -> BisectStep:
        question = self.state.question
        record = self._timed(commit) if question == "speed" else self._tried(commit)
        if question is None:
            question = question_of(record.failure, record.checks) if record.failure else "speed"
            self._keep(question=question)
            record = self._timed(commit) if question == "speed" else record
        answer = answer_to(question, record.failure, record.checks) if question else "skipped"
        if question == "speed" and answer == "skipped":
            answer = "good" if commit == self.state.good or is_no_slower(record.comparison) else answer
        if commit == self.state.bad and answer == "bad" and record.comparison:
            loss = 1 - min(each.interval[1] for each in record.comparison.ratios if each.interval)
            self._keep(threshold=max(self.state.threshold, round(loss / 2, 3)))
        detail = _describe(record)
        subject = self.history.subjects[commit][:200]
        step = BisectStep(commit=commit, subject=subject, answer=answer, detail=detail, record=record.id)
        self._keep(steps=(*self.state.steps, step))
        self.attempt.tell(f"{commit[:12]} is {answer}: {detail}")
        return step

    def _at(self, commit: str) -> Recipe:
        pin = Pin.model_validate({"commit": commit, "from": [str(self.history.clone)]})
        return self.attempt.recipe.model_copy(update={"source": pin, "bench": None})

    def _tried(self, commit: str) -> Record:
        if self.state.question == "build":
            record = self.attempt.inner(self._at(commit), "build").run(partial(build_only, bin_dir=None))
        else:
            inner = self.attempt.inner(self._at(commit), "verify", self.inputs.api_key)
            record = inner.run(partial(verify, bin_dir=None, inputs=self.inputs))
        return _unless_the_host_failed(record)

    def _timed(self, commit: str) -> Record:
        """Against the good commit, measured again each time: a figure from an hour ago is from another host."""
        if not self._baseline:
            self._baseline.append(verified(self.attempt, self._at(self.state.good), self.bench, None, self.held))
        good = self._baseline[0]
        if not good.ready:
            raise _NoBaselineError(_describe(_unless_the_host_failed(good.record)))
        if commit == self.state.good:
            return good.record
        with ExitStack() as held:
            side = verified(self.attempt, self._at(commit), self.bench, None, held)
            record = _unless_the_host_failed(side.record)
            for factor in (1, 3) if side.ready else ():
                rules = CompareSettings((factor * self.rules.looks[0],), self.state.threshold)
                work = partial(compare_sides, a=good, b=side, rules=rules)
                record = _unless_the_host_failed(self.attempt.inner(good.recipe, "compare").run(work))
                _check_baseline(record)
                if record.failure or is_no_slower(record.comparison):
                    break
        return record

    def _keep(self, **changes: object) -> None:
        self.state = self.state.model_copy(update=changes)
        files.write_text(self.saved, self.state.model_dump_json())
        files.write_text(self.attempt.folder / "bisect.csv", csv_files.of_steps(self.state.steps))
        self.attempt.note(bisection=self.state)
        self.attempt.checkpoint()


def _unless_the_host_failed(record: Record) -> Record:
    """Raises before the step is saved, so that the same command tries this commit again."""
    check_prerequisites(record)
    if (failure := record.failure) and is_the_hosts_fault(failure):
        summary = f"{failure.summary}, for which no commit is blamed"
        raise PrerequisiteError(summary, f"{failure.hint} See {record.id}. The same command then goes on.")
    return record


def _check_baseline(comparison: Record) -> None:
    for row in comparison.bench.rows if comparison.bench else ():
        if row.varied["side"] == "A" and row.verdict != "pass":
            raise _NoBaselineError(row.detail)


def _describe(record: Record) -> str:
    if record.comparison and record.comparison.ratios:
        return min(record.comparison.ratios, key=lambda each: each.ratio).describe()
    doubts = [check.detail for check in record.checks if check.status == "inconclusive"]
    return record.failure.summary if record.failure else "; ".join(doubts) or "it passes"
