"""A cell's result, from its own record or from one that stands in for it."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from harness.checks.outcome import Outcome
from harness.commands.pipeline import recorder_for
from harness.errors import Exit, HarnessError
from harness.features.artifacts.base import Subject
from harness.features.artifacts.choose import SourceBuild, subject_for
from harness.release.cells import Cell
from harness.release.decide import describe_trouble, mark_of, result_of
from harness.schema.matrix import CellResult, Status
from harness.schema.record import Kind, Record
from harness.system.progress import Progress


def result_from(cell: Cell, record: Record) -> CellResult:
    status: Status = "not run" if record.exit_code == Exit.PREREQUISITE else record.verdict
    if status == "pass" and record.kind == "build":
        status = "built"
    result = result_of(cell, status, "nothing was run" if status == "built" else describe_trouble(record), record.id)
    artifact = record.artifact.sha256 if cell.recipe.artifact and record.artifact else result.artifact
    not_checked = record.not_checked if status == "pass" else ()
    return result.model_copy(update={"artifact": artifact, "not_checked": not_checked})


class JobOutput(BaseModel):
    """What `matrix --only ID --json` prints."""

    cells: tuple[CellResult]


def record_lost_job(cell: Cell, outcome: Outcome, logs: Path, build_only: bool, progress: Progress) -> Record:
    subject: Subject = SourceBuild()
    with suppress(HarnessError):
        subject = subject_for(cell.recipe)
    kind: Kind = "build" if build_only else "verify"
    recorder = recorder_for(kind, cell.recipe, subject, logs, progress, cell=mark_of(cell))
    return recorder.run(partial(recorder.stop, outcome))
