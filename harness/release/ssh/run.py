"""`matrix --ssh`. While a cell's record is not here, an inconclusive one stands in, so that no older pass counts."""

import fcntl
import secrets
import shutil
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, Field

from harness.checks.outcome import undecided
from harness.errors import HarnessError
from harness.records.store import read
from harness.release.cells import Cell, MatrixFile
from harness.release.decide import result_of
from harness.release.portable import MATRIX
from harness.release.results import JobOutput, record_lost_job, result_from
from harness.release.ssh.connection import HostError
from harness.release.ssh.hosts import labels_of, side_by_side
from harness.release.ssh.machine import Machine
from harness.schema.matrix import CellResult
from harness.system import files, locks
from harness.system.progress import SILENT, Progress


class _Ledger(BaseModel):
    """What one folder of records knows of one host."""

    owner: str = Field(default_factory=lambda: secrets.token_hex(6))
    """It marks this folder's jobs on the host, which other people may use too."""
    stand_ins: dict[str, tuple[str, str]] = {}
    """The id and the commit of a cell, by the record that stands in for it."""


@dataclass
class OverSsh:
    file: MatrixFile
    logs: Path
    build_only: bool
    started: datetime
    """Only a run that resumes this one takes over its jobs."""
    sign: Callable[[str], None]
    goes_on: bool = field(default=False, init=False)
    """A cell is still at work on a host that is out of reach."""

    def run(
        self, cells: Sequence[Cell], chosen: Mapping[str, str], progress: Progress
    ) -> Generator[CellResult, None, None]:
        for cell in (each for each in cells if each.id not in chosen):
            yield result_of(cell, "not run", f"no host has the labels {', '.join(sorted(labels_of(cell)))}")
        own = {name: [cell for cell in cells if chosen.get(cell.id) == name] for name in self.file.matrix.hosts}
        hosts = {name: host for name, host in self.file.matrix.hosts.items() if own[name]}
        yield from side_by_side(hosts, lambda machine: self._work(machine, own[machine.name]), self.logs, progress)

    def _work(self, machine: Machine, left: list[Cell]) -> Iterator[CellResult]:
        with self._ledger(machine) as ledger:
            machine.on_record = lambda record: self._arrived(machine, ledger, record)
            try:
                machine.connect(ledger.owner, f"{self.started:%Y%m%d%H%M%S%f}")
                while left:
                    yield self._run_cell(machine, ledger, left[0])
                    left.pop(0)
            except HarnessError as error:
                yield from (result_of(cell, "not run", f"{machine.name}: {error.summary}") for cell in left)
            except (HostError, OSError, ValueError, LookupError) as error:  # the other hosts go on
                if not machine.stopping.is_set():
                    yield from self._lost(machine, ledger, left, error)

    def _lost(self, machine: Machine, ledger: _Ledger, cells: Sequence[Cell], error: Exception) -> Iterator[CellResult]:
        what = "cannot be reached" if isinstance(error, HostError) and error.is_unreachable else "cannot be used"
        why = f"{machine.name} {what}: {str(error).rstrip('.')}"
        self.goes_on |= bool(machine.job)
        for cell in cells:
            self._stand_in(machine, ledger, cell, why)
            goes_on = ". Its work goes on there, and the same command collects it" * bool(
                machine.job and cell is cells[0]
            )
            yield result_of(cell, "inconclusive", why + goes_on)

    def _run_cell(self, machine: Machine, ledger: _Ledger, cell: Cell) -> CellResult:
        key = machine.connection.host.key
        args = ["matrix", MATRIX, "--only", cell.id, "--json", *["--build-only"] * self.build_only]
        self._stand_in(
            machine, ledger, cell, f"it was sent to {machine.name}, and has not been collected: run matrix --ssh"
        )
        try:
            ended = machine.run([cell], [*args, *(["--key", key] if key else ())])
        except HarnessError as error:  # on this host, as when the source cannot be fetched
            why = error.summary
        else:
            try:
                (printed,) = JobOutput.model_validate_json(ended.printed).cells
            except ValueError:
                return result_of(
                    cell, "inconclusive", f"its job on {machine.name} ended without a result: {ended.said}"
                )
            if printed.record:
                return result_from(cell, read(self.logs / printed.record).record)
            why = f"{machine.name}: {printed.reason}"
        self._drop_stand_ins(machine, ledger, (cell.id, cell.recipe.source.commit))
        return result_of(cell, "not run", why)

    @contextmanager
    def _ledger(self, machine: Machine) -> Iterator[_Ledger]:
        path = self._path(machine)
        with locks.opened_for_locking(path.with_suffix(".lock")) as file:
            locks.wait_for_lock(file, fcntl.LOCK_EX, "Waiting for another run that uses this host", machine)
            ledger = _Ledger()
            with suppress(FileNotFoundError, ValueError):
                ledger = _Ledger.model_validate_json(path.read_bytes())
            yield ledger

    def _path(self, machine: Machine) -> Path:
        return self.logs / f".ssh-{machine.name}.json"

    def _stand_in(self, machine: Machine, ledger: _Ledger, cell: Cell, why: str) -> None:
        record = record_lost_job(cell, undecided("scheduler", why), self.logs, self.build_only, SILENT)
        self._drop_stand_ins(machine, ledger, key := (cell.id, cell.recipe.source.commit))
        ledger.stand_ins[record.id] = key
        files.write_text(self._path(machine), ledger.model_dump_json())

    def _drop_stand_ins(self, machine: Machine, ledger: _Ledger, key: tuple[str, str]) -> None:
        for name in [name for name, own in ledger.stand_ins.items() if own == key]:
            shutil.rmtree(self.logs / Path(name).name, ignore_errors=True)
            del ledger.stand_ins[name]
        files.write_text(self._path(machine), ledger.model_dump_json())

    def _arrived(self, machine: Machine, ledger: _Ledger, name: str) -> None:
        with suppress(HarnessError):  # the gate reports a record that is damaged
            record = read(self.logs / name).record
            self.sign(name)
            if record.cell and record.recipe:
                self._drop_stand_ins(machine, ledger, (record.cell.id, record.recipe.source.commit))
