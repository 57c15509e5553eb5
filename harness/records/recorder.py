"""One attempt and its record, which is written however the attempt ends."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness import __version__
from harness.checks.outcome import Outcome, failed_with, first_failure, undecided, verdict_of
from harness.errors import VERDICT_EXITS, Exit, HarnessError, StageError, as_harness_error, host_error
from harness.records import store
from harness.records.diff import diff
from harness.records.fingerprint import fingerprint_of
from harness.redaction import Secrets
from harness.schema.recipe import Recipe
from harness.schema.record import FORMAT, Kind, Record, Repeat
from harness.schema.results import Failure
from harness.system import host
from harness.system.progress import Advance, Progress


class Attempt(Progress):
    """Gathers what the stages find. It passes their progress on, and keeps their notices for the record."""

    def __init__(self, recipe: Recipe, kind: Kind, logs: Path, progress: Progress, api_key: str | None = None) -> None:
        started, machine = _now(), host.describe()
        self.recipe = recipe
        self.repeats: Record | None = None
        self.outcomes: list[Outcome] = []
        self._progress = progress
        self._secrets = _secrets_of(recipe, api_key)
        try:
            self.folder = store.new_folder(logs, recipe.name, started)
            self.record = Record(
                format=FORMAT,
                id=self.folder.name,
                kind=kind,
                harness=__version__,
                judge=store.judge_hash(),
                started=started,
                recipe=recipe,
                fingerprint=fingerprint_of(recipe),
                host=machine,
            )
            # An attempt that is killed leaves this one behind.
            store.save(self.record, self.folder, self._secrets)
        except OSError as error:
            raise host_error(error) from None

    @contextmanager
    def step(self, title: str) -> Iterator[Advance]:
        with self._progress.step(self._secrets.hide(title)) as advance:
            yield advance

    def notice(self, text: str) -> None:
        if text not in self.record.notices:
            self.note(notices=(*self.record.notices, text))
            self.tell(text)

    def tell(self, text: str) -> None:
        """Say something that the record has elsewhere."""
        self._progress.notice(self._secrets.hide(text))

    def hide_secrets_of(self, recipe: Recipe) -> None:
        """For a second recipe whose runs go into this record."""
        values = {*self._secrets.values, *_secrets_of(recipe).values}
        self._secrets = Secrets(tuple(sorted(values, key=len, reverse=True)))

    def hidden(self, data: Any, key: str = "") -> Any:
        return self._secrets.hide_in(data, key)

    def note(self, **parts: Any) -> None:
        self.record = self.record.model_copy(update=parts)

    def note_server(self, **parts: Any) -> None:
        assert self.record.server
        self.note(server=self.record.server.model_copy(update=parts))

    def checkpoint(self) -> None:
        """Write what is known so far, so that it outlasts a kill."""
        store.write(self.record, self.folder, self._secrets)

    def inner(self, recipe: Recipe, kind: Kind, api_key: str | None = None) -> "Attempt":
        """Another attempt, with a record beside this one's."""
        return Attempt(recipe, kind, self.folder.parent, self._progress, api_key)

    def add(self, outcomes: Iterable[Outcome]) -> None:
        self.outcomes += outcomes

    @property
    def has_failed(self) -> bool:
        return first_failure(self.outcomes) is not None

    def run(self, work: Callable[["Attempt"], None]) -> Record:
        """Do the work and write the record. Only Ctrl-C and our own bugs go on as exceptions."""
        try:
            work(self)
        except StageError as error:
            failure = Failure(
                class_=error.class_, stage=error.stage, summary=error.summary, hint=error.hint, evidence=error.evidence
            )
            self.add([failed_with(error.stage, failure)])
        except (HarnessError, OSError) as error:
            known = as_harness_error(error)
            return self._cut_short("prerequisites", f"{known.summary}. {known.hint}", known.exit_code)
        except KeyboardInterrupt:
            self._cut_short("attempt", "interrupted", Exit.INTERRUPTED)
            raise
        except Exception as error:
            self._cut_short("attempt", f"a bug in the harness: {error!r}", Exit.BUG)
            raise
        return self._finish(VERDICT_EXITS[verdict_of(self.outcomes)])

    def _cut_short(self, name: str, why: str, exit_code: int) -> Record:
        self.add([undecided(name, why)])
        return self._finish(exit_code)

    def _finish(self, exit_code: int) -> Record:
        """`self.record` gets its verdict only once that is on disk, so an interrupt here reports no pass."""
        ending = {
            "finished": _now(),
            "verdict": verdict_of(self.outcomes),
            "exit_code": int(exit_code),
            "failure": first_failure(self.outcomes),
            "checks": tuple(outcome.check for outcome in self.outcomes),
        }
        record = self.record.model_copy(update=ending)
        if self.repeats:
            repeat = Repeat(record=self.repeats.id, differences=diff(self.repeats, record))
            record = record.model_copy(update={"repeats": repeat})
        try:
            self.record = store.save(record, self.folder, self._secrets)
        except OSError as error:
            raise host_error(error) from None
        return self.record


def _secrets_of(recipe: Recipe, api_key: str | None = None) -> Secrets:
    return Secrets.among(
        [os.environ, recipe.build.env, recipe.build.options, recipe.run.env, {"API_KEY": api_key or ""}],
        (*recipe.run.args, *(recipe.server.args if recipe.server else ())),
    )


def _now() -> datetime:
    return datetime.now(UTC)
