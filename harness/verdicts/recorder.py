"""The only writer of record.json. A run gets its record however it ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness import __version__
from harness.checks.outcome import Outcome, failed_with, failure_of, undecided
from harness.errors import VERDICT_EXITS, Exit, HarnessError, StageError, as_harness_error, host_error
from harness.records import store
from harness.records.diff import diff
from harness.records.fingerprint import fingerprint_of
from harness.records.run_folder import RunFolder, hidden_if_killed
from harness.records.settings import secrets_of
from harness.redaction import Secrets
from harness.schema.build import Artifact
from harness.schema.model import ExtraModel, ModelIdentity
from harness.schema.recipe import Recipe
from harness.schema.record import EVIDENCE_FORMAT, FORMAT, CellMark, Kind, Record, RecordPart, Repeat, SubjectKind
from harness.schema.speed import Bench, Row
from harness.system import host, interrupts
from harness.system.progress import Advance, Progress
from harness.verdicts.findings import with_findings
from harness.verdicts.judge import Judgement, judge


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the record of the run that it stopped."""

    def __init__(self, record: Record) -> None:
        self.record = record


class Recorder:
    def __init__(
        self,
        kind: Kind,
        recipe: Recipe | None,
        logs: Path,
        progress: Progress,
        *,
        subject: SubjectKind | None = None,
        artifact: Artifact | None = None,
        cell: CellMark | None = None,
        self_test: str | None = None,
        repeats: Record | None = None,
        secrets: Secrets | None = None,
    ) -> None:
        """Create the run's folder and an inconclusive record, which stays if the run is killed.

        `secrets` are hidden in addition to those of the recipe and the environment.
        """
        started, hidden = datetime.now(UTC), secrets_of(recipe) | (secrets or Secrets(()))
        self.progress = _RecordedProgress(progress, hidden, self._add_notice)
        self._repeats = repeats
        self._ending: Outcome | None = None
        try:
            # These can take long. An interrupt must not leave a folder without a record, which the gate would report.
            fingerprint, machine = fingerprint_of(recipe) if recipe else None, host.describe()
            # The gate goes by a folder's name when its record is damaged.
            name = f"self-test-{self_test}" if self_test else recipe.name if recipe else kind
            with interrupts.deferred():
                root = store.new_folder(logs, name, started)
                self.record = Record(
                    format=FORMAT,
                    evidence_format=EVIDENCE_FORMAT,
                    id=root.name,
                    kind=kind,
                    harness=__version__,
                    judge=store.judge_hash(),
                    cell=cell,
                    self_test=self_test,
                    subject=subject,
                    artifact=artifact,
                    fingerprint=fingerprint,
                    started=started,
                    recipe=recipe,
                    host=machine,
                )
                self.folder = RunFolder(root, self.record, hidden)
                self._update()
                self.checkpoint()
        except OSError as error:
            raise host_error(error) from None

    @property
    def rows(self) -> tuple[Row, ...]:
        return self.record.bench.rows if self.record.bench else ()

    def add(self, *parts: RecordPart | None) -> None:
        """Store parts of the record. Rows and extra models are appended; others replace the part of their type."""
        for part in filter(None, parts):
            if isinstance(part, Row):
                self._update(bench=Bench(rows=(*self.rows, part)))
            elif isinstance(part, ExtraModel):
                self._update(extra_models=(*self.record.extra_models, part))
            else:
                self._update(**{"model" if isinstance(part, ModelIdentity) else type(part).__name__.lower(): part})

    def stop(self, outcome: Outcome) -> None:
        """Note why the command ends early, where the cause is not in this run's folder. It cannot be a pass."""
        self._ending = outcome

    def judge(self) -> Judgement:
        return judge(self.folder, self._ending)

    def checkpoint(self) -> None:
        """Write what is known so far, so that it survives a kill."""
        store.write(self.record, self.folder.root, self.folder.secrets)

    def run(self, work: Callable[[], None]) -> Record:
        """Do the work and write the record. Only Ctrl-C and bugs in the harness are raised again."""
        with hidden_if_killed(self.folder.root, self.folder.secrets):
            try:
                work()
            except StageError as error:
                self.stop(failed_with(error.stage, failure_of(error)))
            except (HarnessError, OSError) as error:
                known = as_harness_error(error)
                return self._cut_short("prerequisites", f"{known.summary}. {known.hint}", known.exit_code)
            except (Exception, KeyboardInterrupt) as error:
                if interrupts.is_interrupt(error):
                    raise Interrupted(self._cut_short("attempt", "interrupted", Exit.INTERRUPTED)) from None
                self._cut_short("attempt", f"a bug in the harness: {error!r}", Exit.BUG)
                raise
            return self._finish()

    def amend(self, finished: Record, artifact: Artifact) -> Record:
        """Name a pack in its build's record. The pack holds that record as it was before."""
        record = finished.model_copy(update={"artifact": artifact})
        return Record.model_validate(store.write(record, self.folder.root, self.folder.secrets))

    def _cut_short(self, name: str, why: str, exit_code: int) -> Record:
        self.stop(undecided(name, why))
        return self._finish(exit_code)

    def so_far(self, exit_code: int | None = None) -> Record:
        """Return the record with the verdict that it would have now."""
        judgement = self.judge()
        ending = {
            "verdict": judgement.verdict,
            "exit_code": int(exit_code or VERDICT_EXITS[judgement.verdict]),
            "failure": judgement.failure,
            "checks": tuple(outcome.check for outcome in judgement.outcomes),
        }
        return with_findings(self.folder).model_copy(update=ending)

    def _finish(self, exit_code: int | None = None) -> Record:
        try:
            judged = self.so_far(exit_code)
            record = judged.model_copy(update={"finished": datetime.now(UTC), "files": self.folder.hashes()})
            if self._repeats:
                repeat = Repeat(record=self._repeats.id, differences=diff(self._repeats, record))
                record = record.model_copy(update={"repeats": repeat})
            return Record.model_validate(store.write(record, self.folder.root, self.folder.secrets))
        except OSError as error:
            raise host_error(error) from None

    def _add_notice(self, text: str) -> bool:
        is_new = text not in self.record.notices
        if is_new:
            self._update(notices=(*self.record.notices, text))
        return is_new

    def _update(self, **fields: Any) -> None:
        self.record = self.record.model_copy(update=fields)
        self.folder.record = Record.model_validate(self.folder.hidden(self.record.model_dump(mode="json")))


class _RecordedProgress(Progress):
    """Shows progress without secrets, and each notice once, which also goes into the record."""

    def __init__(self, shown: Progress, secrets: Secrets, keep: Callable[[str], bool]) -> None:
        self._shown, self._secrets, self._keep = shown, secrets, keep

    @contextmanager
    def step(self, title: str) -> Iterator[Advance]:
        with self._shown.step(self._secrets.hide(title)) as advance:
            yield advance

    def notice(self, text: str) -> None:
        if self._keep(text):
            self._shown.notice(self._secrets.hide(text))
