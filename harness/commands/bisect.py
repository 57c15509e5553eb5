"""The `bisect` command: the first commit at which a recipe fails. Each step is a run with a record of its own."""

import hashlib
import json
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from harness.builds.history import History, clone_for, history_between
from harness.checks.outcome import undecided
from harness.commands.bench import warn_about_unused
from harness.commands.build import build
from harness.commands.compare import CompareSettings, compare_sides
from harness.commands.pipeline import check_config_and_secrets
from harness.commands.side import Side, check_prerequisites, verify_side
from harness.commands.verify import verify
from harness.errors import PrerequisiteError, UsageError
from harness.features.speed.checks import bisection
from harness.recipe import pins
from harness.recipe.for_commands import names_a_pin
from harness.recipe.server_inputs import read_inputs
from harness.reports import csv_files
from harness.schema.recipe import CANARY, UPSTREAM, Part, Pin, Recipe
from harness.schema.record import Record
from harness.schema.speed import Answer, Bisection, BisectStep, Commits, Question
from harness.schema.upgrade import OF_A_SERVER, is_named
from harness.system import cache, files
from harness.system.progress import Progress
from harness.verdicts.recorder import Recorder


class _NoBaselineError(Exception):
    """The good end gives no speed, which says nothing of the commit that it was to be compared with."""


def bisect(
    recipe: Recipe, logs: Path, progress: Progress, refs: list[str], on: Question | None, settings: CompareSettings
) -> Record:
    """`refs` are the good and the bad end. Without `on`, the question is taken from how the bad commit fails."""
    assert recipe.bench
    if on and on not in bisection.QUESTIONS and not _part_of(on):
        hint = f"Give one of {', '.join((*bisection.QUESTIONS, *OF_A_SERVER))}, or a change as `compare` names it."
        raise UsageError(f"--on {on}: that cannot be searched for", hint)
    if on == "score" and not (recipe.server and recipe.server.held_out):
        raise UsageError("--on score needs a held-out set", "Give the recipe a server.held_out section.")
    if recipe.artifact or recipe.build.wheel:
        hint = "Use a recipe without artifact or build.wheel."
        raise UsageError("bisect builds llama.cpp's programs from source", hint)
    if on in (None, "speed"):
        settings.check(recipe)
    secrets = check_config_and_secrets(recipe, read_inputs(recipe).api_key)
    ends = [pins.find(name, Path.cwd()).commit if names_a_pin(name) else name for name in refs]
    place = next((each for each in recipe.source.from_ if isinstance(each, str)), UPSTREAM)
    recorder = Recorder("bisect", recipe, logs, progress, secrets=secrets)
    warn_about_unused(recorder, recipe.bench)

    def work() -> None:
        with ExitStack() as held:
            held.enter_context(cache.using(clone_for(place)))
            history = history_between(place, ends[0], ends[1], recorder.progress)
            good, *_, bad = history.subjects
            state = Bisection(good=good, bad=bad, question=on, threshold=settings.threshold)
            saved = _state_file(recorder, recipe, state, settings)
            _Bisector(recorder, recipe, logs, progress, history, state, saved, settings, held).run()

    return recorder.run(work)


def _part_of(question: Question | None) -> Part | None:
    return next((part for part in OF_A_SERVER if (question or "").partition(".")[0] == part), None)


def _state_file(recorder: Recorder, recipe: Recipe, state: Bisection, settings: CompareSettings) -> Path:
    """Return where the finished steps are kept. A changed input, such as the held-out set, gives another file."""
    record = recorder.record
    parts = [part and part.model_dump(mode="json") for part in (state, recipe, record.fingerprint, record.host)]
    path = recipe.model.path
    model = files.signature(Path(path)) if path and path != CANARY else None
    key = json.dumps([parts, repr(settings), model, str(recorder.folder.root.parent)])
    return cache.folder("histories") / f"steps-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


@dataclass
class _Bisector:
    recorder: Recorder
    recipe: Recipe
    logs: Path
    progress: Progress
    history: History
    state: Bisection
    saved: Path
    settings: CompareSettings
    held: ExitStack
    _baseline: Side | None = None

    def run(self) -> None:
        with suppress(FileNotFoundError, ValidationError):
            self.state = Bisection.model_validate_json(self.saved.read_bytes())
            self.recorder.progress.notice(f"Resuming after the {len(self.state.steps)} steps of a stopped bisection.")
        self.recorder.folder.write(bisection.NAME, Commits(commits=tuple(self.history.subjects)))
        self._keep()
        try:
            if self._answer(self.state.bad) == "bad" and self._answer(self.state.good) == "good":
                self._search()
        except _NoBaselineError as error:
            self.recorder.stop(undecided(bisection.NAME, f"--good {self.state.good[:12]} cannot be measured: {error}"))
        else:
            self.saved.unlink(missing_ok=True)

    def _answer(self, commit: str) -> str:
        return (next((each for each in self.state.steps if each.commit == commit), None) or self._step(commit)).answer

    def _search(self) -> None:
        with self.recorder.progress.step(f"Bisecting {len(self.history.subjects) - 1} commits") as advance:
            while True:
                answers = {step.commit: step.answer for step in self.state.steps}
                left = bisection.suspects(list(self.history.subjects), answers)
                if not (middle := bisection.next_to_try(left, answers)):
                    break
                advance(len(answers) - 2, len(answers) - 2 + (len(left) - 1).bit_length())
                self._step(middle)
        self._keep(first_bad=tuple(left))

    def _step(self, commit: str) -> BisectStep:
        question = self.state.question
        if question and (part := _part_of(question)):
            return self._note(commit, *self._compared(commit, part, question))
        record = self._timed(commit) if question == "speed" else self._tried(commit)
        if question is None:
            question = bisection.question_of(record.failure, record.checks) if record.failure else "speed"
            self._keep(question=question)
            record = self._timed(commit) if question == "speed" else record
        answer = bisection.answer_to(question, record.failure, record.checks) if question else "skipped"
        if question == "speed" and answer == "skipped":
            answer = "good" if commit == self.state.good or bisection.is_no_slower(record.comparison) else answer
        if commit == self.state.bad and answer == "bad" and record.comparison:
            loss = 1 - min(each.interval[1] for each in record.comparison.ratios if each.interval)
            self._keep(threshold=max(self.state.threshold, round(loss / 2, 3)))
        return self._note(commit, answer, _describe(record), record)

    def _note(self, commit: str, answer: Answer, detail: str, record: Record) -> BisectStep:
        subject = self.history.subjects[commit][:200]
        step = BisectStep(commit=commit, subject=subject, answer=answer, detail=detail, record=record.id)
        self._keep(steps=(*self.state.steps, step))
        self.progress.notice(self.recorder.folder.secrets.hide(f"{commit[:12]} is {answer}: {detail}"))
        return step

    def _at(self, commit: str) -> Recipe:
        source = {"commit": commit, "from": [str(self.history.clone)], "patches": self.recipe.source.patches}
        accepted = self.recipe.compare and self.recipe.compare.model_copy(update={"against": None})
        return self.recipe.model_copy(update={"source": Pin.model_validate(source), "bench": None, "compare": accepted})

    def _tried(self, commit: str) -> Record:
        command = build if self.state.question == "build" else verify
        return _unless_the_host_failed(command(self._at(commit), self.logs, self.progress))

    def _verified(self, commit: str, part: Part, held: ExitStack) -> Side:
        recipe = self._at(commit).model_copy(update={"bench": self.recipe.bench})
        # Without `flags`, a flag that this commit rejects would hide every other change.
        parts: tuple[Part, ...] = (part,) if part == "speed" else (part, "flags")
        return verify_side(recipe, parts, self.logs, self.progress, held, is_new=commit != self.state.good)

    def _good(self, part: Part) -> Side:
        good = self._baseline = self._baseline or self._verified(self.state.good, part, self.held)
        if not good.context:
            raise _NoBaselineError(_describe(_unless_the_host_failed(good.record)))
        return good

    def _compare(self, side: Side, part: Part, settings: CompareSettings) -> Record:
        good, secrets = self._good(part), self.recorder.folder.secrets
        recorder = Recorder("compare", good.recipe, self.logs, self.progress, subject="source", secrets=secrets)
        return _unless_the_host_failed(recorder.run(partial(compare_sides, recorder, good, side, settings, [part])))

    def _compared(self, commit: str, part: Part, question: str) -> tuple[Answer, str, Record]:
        """A part is bad if it blocks. A change that is named in full is bad even if it does not."""
        good = self._good(part)
        if commit == self.state.good:
            return "good", "it is what the others are compared with", good.record
        with ExitStack() as held:
            if not (side := self._verified(commit, part, held)).context:
                return "skipped", _describe(_unless_the_host_failed(side.record)), side.record
            record = self._compare(side, part, self.settings)
        for change in record.comparison.changes if record.comparison else ():
            if is_named(change.name, question) and (change.blocks or question != part):
                return "bad", change.summary, record
        is_judged = record.checks and all(each.status in ("pass", "fail") for each in record.checks)
        return ("good", f"no change in {question}", record) if is_judged else ("skipped", _describe(record), record)

    def _timed(self, commit: str) -> Record:
        """Compare with the good commit, which is measured again each time, since a host's speed drifts."""
        good = self._good("speed")
        if commit == self.state.good:
            return good.record
        with ExitStack() as held:
            side = self._verified(commit, "speed", held)
            record = _unless_the_host_failed(side.record)
            for factor in (1, 3) if side.context else ():
                settings = CompareSettings((factor * self.settings.looks[0],), self.state.threshold)
                record = self._compare(side, "speed", settings)
                _check_baseline(record)
                if record.failure or bisection.is_no_slower(record.comparison):
                    break
        return record

    def _keep(self, **changes: object) -> None:
        self.state = self.state.model_copy(update=changes)
        files.write_text(self.saved, self.state.model_dump_json())
        files.write_text(self.recorder.folder.path("bisect.csv"), csv_files.of_steps(self.state.steps))
        self.recorder.add(self.state)
        self.recorder.checkpoint()


def _unless_the_host_failed(record: Record) -> Record:
    """Raise if the host was at fault. The step is then not saved, so the same command tries this commit again."""
    check_prerequisites(record)
    if (failure := record.failure) and bisection.is_the_hosts_fault(failure):
        summary = f"{failure.summary}, for which no commit is blamed"
        raise PrerequisiteError(summary, f"{failure.hint} See {record.id}. The same command then resumes.")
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
