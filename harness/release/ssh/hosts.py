"""Which host takes which cell, and the hosts at work side by side."""

import queue
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from pydantic import ValidationError

from harness.errors import HarnessError, UsageError
from harness.release.cells import Cell, MatrixFile
from harness.release.portable import MATRIX
from harness.release.ssh.connection import Connection, HostError
from harness.release.ssh.machine import Machine
from harness.schema.matrix import Host
from harness.schema.printed import Diagnosis
from harness.system.progress import Progress

T = TypeVar("T")


def labels_of(cell: Cell) -> set[str]:
    """A cell's name counts as a label. Without any, it wants the backend of its GPU. `self-hosted` is for CI."""
    own = {each.lower() for each in (*cell.traits.labels, *filter(None, [cell.name]))} - {"self-hosted"}
    return own or ({cell.recipe.backend} if cell.needs_gpu else set())


def fitting(cell: Cell, hosts: Mapping[str, Host]) -> list[str]:
    """A host's name counts as one of its labels."""
    return [name for name, host in hosts.items() if labels_of(cell) <= {each.lower() for each in (name, *host.labels)}]


def assign(file: MatrixFile, cells: Sequence[Cell]) -> dict[str, str]:
    """Return each cell's host. `cells` are all of the matrix, so that a cell has the same host in every run."""
    if not (hosts := file.matrix.hosts):
        raise UsageError(f"{file.path} has no hosts", "Add some, as in hosts: {rtx: {ssh: gpu1, labels: [cuda]}}")
    load, chosen = Counter[str](), {}
    for cell in sorted(cells, key=lambda each: len(fitting(each, hosts))):
        if names := fitting(cell, hosts):
            chosen[cell.id] = min(names, key=load.__getitem__)
            load[chosen[cell.id]] += 1
    return chosen


def side_by_side(
    hosts: Mapping[str, Host], work: Callable[[Machine], Iterator[T]], logs: Path, progress: Progress
) -> Iterator[T]:
    """Yield what `work` yields for each host, as it comes. If this is left early, the hosts' jobs are ended."""
    results: queue.SimpleQueue[tuple[T] | BaseException | None] = queue.SimpleQueue()

    def serve(machine: Machine) -> None:
        try:
            for result in work(machine):
                results.put((result,))
            machine.show("Nothing more to do")
            results.put(None)
        except BaseException as error:
            results.put(error)

    with progress.lines(list(hosts)) as show:
        machines = [Machine(name, Connection(host), logs, progress, show[name]) for name, host in hosts.items()]
        threads = [threading.Thread(target=serve, args=(each,), daemon=True) for each in machines]
        with _ending(machines, threads):
            for _ in machines:
                while (result := results.get()) is not None:
                    if isinstance(result, BaseException):
                        raise result
                    yield result[0]


@contextmanager
def _ending(machines: Sequence[Machine], threads: Sequence[threading.Thread]) -> Iterator[None]:
    try:
        for thread in threads:
            thread.start()
        yield
    except BaseException:
        with ThreadPoolExecutor() as pool:
            pool.map(_end, machines, threads)
        raise


def _end(machine: Machine, thread: threading.Thread) -> None:
    machine.stopping.set()
    machine.connection.hang_up()
    thread.join(5)
    try:
        machine.cancel()
    except HostError as error:
        machine.notice(f"its work could not be ended: {error}")


def diagnose_hosts(file: MatrixFile, cells: Sequence[Cell], progress: Progress) -> dict[str, Diagnosis | str]:
    """Return what each host can build and run of the cells that fit it, or why it did not say."""
    hosts = file.matrix.hosts

    def ask(machine: Machine) -> Iterator[tuple[str, Diagnosis | str]]:
        own = [cell for cell in cells if machine.name in fitting(cell, hosts)]
        try:
            machine.connect(secrets.token_hex(6), "doctor")
            ended = machine.run(own or cells, ["doctor", MATRIX, "--json"], with_files=False)
            yield machine.name, Diagnosis.model_validate_json(ended.printed)
        except (HostError, HarnessError) as error:
            yield machine.name, str(error)
        except ValidationError:
            yield machine.name, ended.said

    with TemporaryDirectory(prefix="llama-harness-") as logs:
        found = dict(side_by_side(hosts, ask, Path(logs), progress))
    return {name: found[name] for name in hosts}


def not_ready(file: MatrixFile, cells: Sequence[Cell], found: Mapping[str, Diagnosis | str]) -> dict[str, str]:
    """Return why each required cell could not run on its host."""
    chosen, reasons = assign(file, cells), {}
    for cell in (each for each in cells if each.traits.required):
        if cell.id not in chosen:
            reasons[cell.id] = f"no host has the labels {', '.join(sorted(labels_of(cell)))}"
        elif isinstance(told := found[chosen[cell.id]], str):
            reasons[cell.id] = f"{chosen[cell.id]} did not answer"
        elif not _is_ready(told, cell):
            reasons[cell.id] = f"{chosen[cell.id]} is not ready for {cell.recipe.name}"
    return reasons


def _is_ready(told: Diagnosis, cell: Cell) -> bool:
    own = [each for each in told.recipes if each.recipe == cell.recipe.name]
    return bool(own) and all((each.can_build or cell.recipe.artifact) and each.can_run is not False for each in own)
