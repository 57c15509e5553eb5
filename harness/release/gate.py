"""The `gate` command: decide from the records whether a matrix has passed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path

from harness.features.artifacts.choose import hash_on_this_host
from harness.records.find import Gathered, gather
from harness.records.fingerprint import hash_file
from harness.release import decide as rules
from harness.release import screens as release
from harness.release.cells import cells_of, is_named
from harness.release.open_matrix import MatrixChoice, open_matrix, resolve_branches
from harness.release.pages import formats
from harness.schema.gate import Gate
from harness.schema.matrix import Matrix
from harness.system.progress import Progress
from harness.verdicts.audit import audit


@dataclass(frozen=True)
class GateOptions:
    logs: Sequence[Path]
    max_age_days: float | None = None
    trust: Sequence[Path] = ()
    summary: Path | None = None
    """A file to which the grid is appended as Markdown."""


def decider_for(choice: MatrixChoice, options: GateOptions, progress: Progress) -> Callable[[Gathered], Gate]:
    file = open_matrix(choice, progress)
    policy = policy_for(file.matrix, options.max_age_days, options.trust)
    cells = cells_of(file, resolve_branches(file, choice.commits, progress))
    for index, waiver in enumerate(file.matrix.waivers):
        if not any(is_named(cell, waiver.cell) for cell in cells):
            progress.notice(f"waivers.{index} matches no cell: {waiver.cell}. `matrix --list` has the ids.")
    return partial(rules.gate, cells, policy=policy)


def gate(choice: MatrixChoice, options: GateOptions, progress: Progress) -> Gate:
    result = decider_for(choice, options, progress)(gather(options.logs))
    if options.summary:
        screen = release.of_gate(result)
        with options.summary.open("a", encoding="utf-8") as stream:
            stream.write(formats.markdown_section(f"Gate: {screen.word}, {screen.headline}", screen.table) + "\n")
    return result


def policy_for(matrix: Matrix, max_age_days: float | None = None, trust: Sequence[Path] = ()) -> rules.Policy:
    keys = []
    if trust:
        from harness.records.attest import load_trusted  # imports cryptography

        keys = [load_trusted(path) for path in trust]
    return rules.Policy(
        now=datetime.now(UTC),
        max_age=timedelta(days=matrix.max_age_days if max_age_days is None else max_age_days),
        waivers=matrix.waivers,
        audit=partial(audit, trusted=keys),
        hash_of=cache(hash_file),
        hash_of_artifact=hash_on_this_host,
        checks_signatures=bool(keys),
    )
