"""The `matrix` command: run a matrix's cells on this host or through a scheduler, and resume after an interruption."""

import hashlib
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from pydantic import AwareDatetime, ValidationError

from harness.backends import BACKENDS
from harness.builds.toolchain import named_architectures
from harness.checks.outcome import Outcome, failed, undecided
from harness.commands.build import build
from harness.commands.doctor import readiness_of
from harness.commands.verify import verify
from harness.errors import Exit, PrerequisiteError, UsageError
from harness.recipe.inputs import model_bytes
from harness.records.store import gather, read
from harness.redaction import hide_logins
from harness.release import ci_jobs
from harness.release.cells import Cell, MatrixFile, cells_of, is_claimed, is_named, select
from harness.release.decide import CellDecider, mark_of, result_of
from harness.release.gate import MatrixChoice, as_at_flag, open_matrix, policy_for, resolve_branches
from harness.release.results import JobOutput, record_lost_job, result_from
from harness.release.scheduler import Job, JobResult, Scheduler
from harness.release.slurm import SlurmScheduler
from harness.release.ssh.hosts import assign
from harness.release.ssh.run import OverSsh
from harness.schema.base import Frozen
from harness.schema.matrix import CellResult
from harness.schema.recipe import Recipe
from harness.schema.results import FailureClass
from harness.system import files, installation, locks
from harness.system.host import find_gpus
from harness.system.progress import Progress
from harness.verdicts.audit import audit

# Older progress is from the previous night, and is not resumed.
_RESUMABLE = timedelta(hours=18)
Results = Generator[CellResult, None, None]
_FAILURE_CLASSES: dict[str, FailureClass] = {"timed out": "timeout", "out of memory": "allocation"}


@dataclass(frozen=True)
class MatrixOptions:
    logs: Path
    only: Sequence[str] = ()
    failed: bool = False
    build_only: bool = False
    slurm: bool = False
    ssh: bool = False
    key: Path | None = None
    """A private key that signs the cells' records."""


def list_cells(
    choice: MatrixChoice, options: MatrixOptions, progress: Progress
) -> tuple[MatrixFile, list[Cell], dict[str, str]]:
    """Return the matrix, its selected cells, and the commit of each branch."""
    file = open_matrix(choice, progress)
    commits = resolve_branches(file, choice.commits, progress)
    cells = cells_of(file, commits)
    return file, _select(cells, options, _decider(file, cells, options) if options.failed else None), commits


def emit_jobs(choice: MatrixChoice, options: MatrixOptions, system: str, progress: Progress) -> dict[str, object]:
    """Return the selected cells as jobs for `github` or `gitlab`."""
    if any(hide_logins(word) != word for word in choice.arguments({})):
        raise UsageError("--source holds a login, which would be written into the pipeline", "Use a credential helper.")
    file, cells, commits = list_cells(choice, options, progress)
    if choice.pin:  # a release must not wait for a machine that is away, nor fail on a cell that the gate waives
        waivers = [each for each in file.matrix.waivers if each.holds_at(datetime.now(UTC))]
        cells = [cell for cell in cells if not any(is_named(cell, each.cell) for each in waivers)] or cells
    ci_jobs.check_runners(cells)
    if system == "github":
        return ci_jobs.for_github(cells, as_at_flag(commits), installation.origin())
    # Only a release names its pin.
    return ci_jobs.for_gitlab(cells, choice.arguments(commits), bool(choice.pin), installation.origin())


def run_matrix(choice: MatrixChoice, options: MatrixOptions, progress: Progress) -> list[CellResult]:
    file = open_matrix(choice, progress)
    path, sign = _progress_path(file, choice, options), _signing(options)
    state = _read_progress(path) or MatrixProgress(
        started=datetime.now(UTC), commits=resolve_branches(file, choice.commits, progress)
    )
    everything = cells_of(file, state.commits)
    decider = _decider(file, everything, options) if options.failed or state.results else None
    results = _results_to_keep(state, everything, decider) if decider else {}
    cells = _select(everything, options, decider, state)
    if state.results:
        progress.notice(f"Resuming after {len(results)} finished cells. To start again, remove {path}.")
    for kept in results.values():
        sign(kept.record)
    left = [cell for cell in cells if cell.id not in results]
    remote = OverSsh(file, options.logs, options.build_only, state.started, sign)
    if options.slurm:
        arguments = choice.arguments(state.commits)
        running = _run_as_jobs(left, arguments, SlurmScheduler(options.logs, progress), options, progress)
    elif options.ssh:
        running = remote.run(left, assign(file, everything), progress)
    else:
        running = _run_here(left, options, progress)
    _write_progress(path, state, results)
    with closing(running):
        for result in running:
            results[result.id] = result
            _write_progress(path, state, results)
            progress.notice(f"{result.id}: {result.status}")
            sign(result.record)
    if not remote.goes_on:  # otherwise the next run resumes, and so collects that cell
        path.unlink(missing_ok=True)
    found = [results[cell.id] for cell in cells]
    return (
        list(map(partial(_as_at_the_gate, _decider(file, everything, options)), cells, found)) if options.ssh else found
    )


def _as_at_the_gate(decider: CellDecider, cell: Cell, result: CellResult) -> CellResult:
    """A host may have used files of its own, or have another clock."""
    if result.status != "pass" or (decided := decider.decide(cell)).status == "pass":
        return result
    return result.model_copy(update={"status": "inconclusive", "reason": f"it passed there, but {decided.reason}"})


def _signing(options: MatrixOptions) -> Callable[[str | None], None]:
    """The key is read at once, so that a wrong one costs no build."""
    if not options.key:
        return lambda _: None
    from harness.records.attest import attest, load_signer  # imports cryptography

    signer = load_signer(options.key)

    def sign(record: str | None) -> None:
        if record and audit(stored := read(options.logs / record)).result == "sound":
            attest(stored, signer)

    return sign


def exit_code(results: Sequence[CellResult]) -> Exit:
    """Return the exit code of the worst required cell. Optional cells count only if none is required."""
    statuses = {each.status for each in results if each.required} or {each.status for each in results}
    codes = {"fail": Exit.FAIL, "inconclusive": Exit.INCONCLUSIVE, "not run": Exit.PREREQUISITE}
    return next((code for status, code in codes.items() if status in statuses), Exit.PASS)


class MatrixProgress(Frozen):
    """What one run of a matrix has resolved and finished. It is kept beside the records until the run ends."""

    started: AwareDatetime
    commits: dict[str, str]
    results: dict[str, CellResult] = {}
    """By the cell's id."""


def _progress_path(file: MatrixFile, choice: MatrixChoice, options: MatrixOptions) -> Path:
    # Hosts may share the folder, so the name depends on the host. It must not depend on a secret.
    where = [platform.node(), str(file.path.absolute()), hide_logins(file.source or "")]
    asked = [
        file.pin,
        file.branches,
        choice.at,
        options.only,
        options.failed,
        options.build_only,
        options.slurm,
        options.ssh,
    ]
    return options.logs / f".matrix-{hashlib.sha256(json.dumps([where, asked]).encode()).hexdigest()[:16]}.json"


def _read_progress(path: Path) -> MatrixProgress | None:
    with suppress(FileNotFoundError, ValidationError):
        state = MatrixProgress.model_validate_json(path.read_bytes())
        return state if abs(datetime.now(UTC) - state.started) < _RESUMABLE else None
    return None


def _write_progress(path: Path, state: MatrixProgress, results: Mapping[str, CellResult]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, state.model_copy(update={"results": state.results | dict(results)}).model_dump_json())


def _results_to_keep(state: MatrixProgress, cells: Sequence[Cell], decider: CellDecider) -> dict[str, CellResult]:
    """Return the results from before an interruption whose records still describe their cells."""
    earlier = ((cell, state.results.get(cell.id)) for cell in cells)
    return {
        cell.id: result.model_copy(update={"required": cell.traits.required})
        for cell, result in earlier
        if result and result.record and decider.is_current(cell, result.record)
    }


def _decider(file: MatrixFile, cells: Sequence[Cell], options: MatrixOptions) -> CellDecider:
    return CellDecider(cells, gather([options.logs] if options.logs.exists() else []), policy_for(file.matrix))


def _select(
    cells: Sequence[Cell], options: MatrixOptions, decider: CellDecider | None, state: MatrixProgress | None = None
) -> list[Cell]:
    """Apply --only and --failed. A cell that --failed selected before an interruption stays selected."""
    if not (options.failed and decider):
        return select(cells, options.only)
    earlier = state.results if state else {}
    return select(cells, options.only, lambda cell: cell.id in earlier or decider.needs_another_run(cell))


def _run_here(cells: Sequence[Cell], options: MatrixOptions, progress: Progress) -> Results:
    for number, cell in enumerate(cells, start=1):
        progress.notice(f"Cell {number} of {len(cells)}: {cell.id}")
        recipe = _with_architecture(cell.recipe, progress) if options.build_only else cell.recipe
        # On the cell's own machine, a missing device is a failure, and must leave a record.
        if not is_claimed(cell, options.only) and (why := _why_not_here(cell, recipe, options.build_only)):
            yield result_of(cell, "not run", why)
        else:
            yield _run_cell(cell, recipe, options, progress)


def _run_cell(cell: Cell, recipe: Recipe, options: MatrixOptions, progress: Progress) -> CellResult:
    try:
        if options.build_only:
            return result_from(cell, build(recipe, options.logs, progress, cell=mark_of(cell)))
        with locks.gpu_turn({**os.environ, **recipe.run.env}, progress) if cell.needs_gpu else nullcontext():
            return result_from(cell, verify(recipe, options.logs, progress, cell=mark_of(cell)))
    except (UsageError, PrerequisiteError) as error:
        return result_of(cell, "not run", error.summary)


def _why_not_here(cell: Cell, recipe: Recipe, building: bool) -> str | None:
    """Return why this host should skip the cell, or `None` to run it.

    CPU recipes are not probed, because their build reports a missing tool quickly.
    """
    if cell.name and not building:
        return f"it stands for one machine: run it there, with --only {cell.name}"
    if recipe.artifact:  # it needs no toolchain, which the probe would
        return "this host has no GPU" if cell.needs_gpu and not (building or find_gpus()) else None
    if not recipe.has_devices or not recipe.build.probe:
        return None
    readiness = readiness_of(recipe)
    if readiness.can_build and (building or readiness.can_run is not False):
        return None
    gaps = [each for each in readiness.findings if each.status == "missing"]
    return "; ".join(f"{each.name}: {each.detail}" for each in gaps if each.needed_to == "build" or not building)


def _with_architecture(recipe: Recipe, progress: Progress) -> Recipe:
    """Return the recipe with a GPU architecture, which a builder without a GPU cannot detect."""
    backend = BACKENDS[recipe.backend]
    if not backend.architecture_options or named_architectures(backend, recipe.build.options):
        return recipe
    progress.notice(f"The recipe names no GPU architecture, so this builds for {backend.example_architecture}.")
    options = {**recipe.build.options, backend.architecture_options[0]: backend.example_architecture}
    return recipe.model_copy(update={"build": recipe.build.model_copy(update={"options": options})})


def _run_as_jobs(
    cells: Sequence[Cell], arguments: Sequence[str], scheduler: Scheduler, options: MatrixOptions, progress: Progress
) -> Results:
    command = [sys.executable, "-m", "harness", "matrix", *arguments, f"--logs={options.logs.absolute()}", "--json"]
    command += ["--build-only"] if options.build_only else []
    by_id = {cell.id: cell for cell in cells}
    for cell in () if options.build_only else cells:
        if cell.recipe.model.hf and not cell.traits.slurm.memory:
            progress.notice(f"{cell.id}: the model's size is not known here. For a large one, set slurm.memory.")
    jobs = [_job(cell, (*command, "--only", cell.id), options) for cell in cells]
    for ended in scheduler.run(jobs):
        cell = by_id[ended.job.name]
        if ended.ending == "refused":
            yield result_of(cell, "not run", ended.detail)
        elif printed := _printed_result(ended):
            yield printed
        else:
            # The job left no verdict, so this record is what the gate sees.
            yield result_from(
                cell, record_lost_job(cell, _outcome_of(ended), options.logs, options.build_only, progress)
            )


def _job(cell: Cell, argv: tuple[str, ...], options: MatrixOptions) -> Job:
    per_core = int(BACKENDS[cell.recipe.backend].gib_per_job * 2**30)
    model = 0 if options.build_only else model_bytes(cell.recipe)
    return Job(cell.id, argv, cell.needs_gpu and not options.build_only, cell.traits, per_core, model)


def _printed_result(ended: JobResult) -> CellResult | None:
    """Return the result that the job printed.

    A job that was ended from outside has none: the signal may have reached llama.cpp first, and looked like a crash.
    """
    for _ in range(10 if ended.ending in ("exited", "unknown") else 0):  # a network file system shows the file late
        with suppress(OSError, ValueError):
            return JobOutput.model_validate_json(ended.stdout.read_bytes() if ended.stdout else b"").cells[0]
        time.sleep(0.3)
    return None


def _outcome_of(ended: JobResult) -> Outcome:
    last = files.read_fact(ended.stderr).rpartition("\n")[2][:200] if ended.stderr else ""
    summary = f"{ended.detail} without a result{f': {last}' if last else ''}"
    if ended.reason:
        return undecided("scheduler", f"{ended.reason}: {ended.detail} without a result; run it again with --failed")
    hint = f"Read {ended.stderr}, and check the cell's slurm.time and slurm.args."
    return failed("run", _FAILURE_CLASSES.get(ended.ending, "crash"), summary, hint)
