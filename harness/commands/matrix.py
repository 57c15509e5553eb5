"""A matrix's cells, run one after the other on this host. After a stop, the same command goes on."""

import hashlib
import json
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from pydantic import AwareDatetime, ValidationError

from harness.backends import BACKENDS
from harness.builds.options import named_architectures
from harness.commands.doctor import readiness_of
from harness.commands.pin import resolve
from harness.commands.verify import build_only, verify
from harness.errors import Exit, UsageError
from harness.recipe.cells import Cell, MatrixFile, is_claimed
from harness.recipe.server_inputs import read_inputs
from harness.records.gate import result_of
from harness.records.recorder import Attempt
from harness.schema.base import Frozen
from harness.schema.gate import CellResult, Status
from harness.schema.recipe import UPSTREAM, Recipe
from harness.schema.record import CellMark, Record
from harness.system import files, locks
from harness.system.progress import Progress

# Older work is last night's, and tonight's run must not take it for its own.
_RESUMABLE = timedelta(hours=18)

Runner = Callable[[Sequence[Cell]], Iterator[CellResult]]


class _State(Frozen):
    started: AwareDatetime
    commits: dict[str, str]
    results: dict[str, CellResult] = {}
    """By a hash of the cell, so that one whose recipe or model has changed runs again."""


@dataclass
class MatrixProgress:
    """What one run of a matrix has resolved and finished, kept beside the records until it ends."""

    path: Path
    state: _State

    @classmethod
    def begin(
        cls, file: MatrixFile, asked: object, at: Mapping[str, str], logs: Path, progress: Progress
    ) -> "MatrixProgress":
        # Hosts may share the folder, and one must not take another's results for its own.
        where = platform.node(), str(file.path.absolute())
        key = _digest(where, file.matrix.model_dump(mode="json"), file.pin, file.source, at, asked)
        path, now = logs / f".matrix-{key}.json", datetime.now(UTC)
        with suppress(FileNotFoundError, ValidationError):
            state = _State.model_validate_json(path.read_bytes())
            if now - state.started < _RESUMABLE:
                progress.notice(f"Going on after {len(state.results)} cells. To start again, remove {path}.")
                return cls(path, state)
        return cls(path, _State(started=now, commits=commits_of(file, at, progress)))

    def run(self, cells: Sequence[Cell], runner: Runner, progress: Progress) -> list[CellResult]:
        keys = {cell.id: _key_of(cell) for cell in cells}
        self._keep({})
        for result in runner([cell for cell in cells if keys[cell.id] not in self.state.results]):
            self._keep({keys[result.id]: result})
            progress.notice(f"{result.id}: {result.status}")
        self.path.unlink(missing_ok=True)
        return [self.state.results[key] for key in keys.values()]

    def _keep(self, results: dict[str, CellResult]) -> None:
        self.state = self.state.model_copy(update={"results": self.state.results | results})
        self.path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(self.path, self.state.model_dump_json())


def _key_of(cell: Cell) -> str:
    path = cell.recipe.model.path
    return _digest(cell.id, cell.recipe.model_dump(mode="json"), path and files.signature(Path(path)))


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def commits_of(file: MatrixFile, at: Mapping[str, str], progress: Progress) -> dict[str, str]:
    """Each branch is resolved once, for all cells."""
    if unknown := at.keys() - set(file.branches):
        raise UsageError(
            f"--at names {unknown.pop()}, which the matrix does not follow", "Use --pin for another commit."
        )
    return {name: at.get(name) or resolve(name, file.source or UPSTREAM, progress).commit for name in file.branches}


def run_here(
    cells: Sequence[Cell], only: Sequence[str], logs: Path, building: bool, progress: Progress
) -> Iterator[CellResult]:
    for number, cell in enumerate(cells, start=1):
        progress.notice(f"Cell {number} of {len(cells)}: {cell.id}")
        recipe = _for_a_builder(cell.recipe, progress) if building else cell.recipe
        # On the cell's own machine, a device that is missing is a failure, and must leave a record.
        if not is_claimed(cell, only) and (why := _why_not_here(cell, recipe, building)):
            yield result_of(cell, "not run", why)
        elif building:
            attempt = attempt_for(cell, Attempt(recipe, "build", logs, progress))
            yield result_for(cell, attempt.run(partial(build_only, bin_dir=None)))
        else:
            yield _verified(cell, logs, progress)


def _verified(cell: Cell, logs: Path, progress: Progress) -> CellResult:
    try:
        inputs = read_inputs(cell.recipe)
    except UsageError as error:
        return result_of(cell, "not run", error.summary)
    with locks.gpu_turn({**os.environ, **cell.recipe.run.env}, progress) if cell.needs_gpu else nullcontext():
        attempt = attempt_for(cell, Attempt(cell.recipe, "verify", logs, progress, inputs.api_key))
        return result_for(cell, attempt.run(partial(verify, bin_dir=None, inputs=inputs)))


def attempt_for(cell: Cell, attempt: Attempt) -> Attempt:
    attempt.note(cell=CellMark(id=cell.id, name=cell.name))
    attempt.checkpoint()
    return attempt


def _why_not_here(cell: Cell, recipe: Recipe, building: bool) -> str | None:
    """A host that has no device is not asked to fail. A CPU recipe finds its gaps by itself, and quickly."""
    if cell.name and not building:
        return f"it stands for one machine: run it there, with --only {cell.name}"
    if recipe.backend == "cpu" or not recipe.build.probe:
        return None
    readiness = readiness_of(recipe)
    if readiness.can_build and (building or readiness.can_run is not False):
        return None
    gaps = [each for each in readiness.findings if each.status == "missing"]
    return "; ".join(f"{each.name}: {each.detail}" for each in gaps if each.needed_to == "build" or not building)


def _for_a_builder(recipe: Recipe, progress: Progress) -> Recipe:
    backend = BACKENDS[recipe.backend]
    if not backend.architecture_options or named_architectures(backend, recipe.build.options):
        return recipe
    progress.notice(f"The recipe names no GPU architecture, so this builds for {backend.example_architecture}.")
    options = {**recipe.build.options, backend.architecture_options[0]: backend.example_architecture}
    return recipe.model_copy(update={"build": recipe.build.model_copy(update={"options": options})})


def result_for(cell: Cell, record: Record) -> CellResult:
    status: Status = "not run" if record.exit_code == Exit.PREREQUISITE else record.verdict
    status = "built" if status == "pass" and record.kind == "build" else status
    doubts = "; ".join(check.detail for check in record.checks if check.status == "inconclusive")
    reason = f"{record.failure.class_}: {record.failure.summary}" if record.failure else doubts
    return result_of(cell, status, "nothing was run" if status == "built" else reason, record.id)


def exit_code(results: Sequence[CellResult]) -> Exit:
    """Optional cells count only where none is required."""
    statuses = {each.status for each in results if each.required} or {each.status for each in results}
    codes = {"fail": Exit.FAIL, "inconclusive": Exit.INCONCLUSIVE, "not run": Exit.PREREQUISITE}
    return next((code for status, code in codes.items() if status in statuses), Exit.PASS)
