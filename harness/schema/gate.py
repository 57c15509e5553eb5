"""What `matrix` and `gate` print."""

from typing import Literal

from pydantic import Field

from harness.schema.base import Frozen
from harness.schema.matrix import Waiver


class Damaged(Frozen):
    path: str
    problem: str
    may_hide_a_run: bool = Field(default=True, exclude=True)
    """False for a stray file with no log beside it."""


Status = Literal["pass", "fail", "inconclusive", "missing", "built", "not run"]


class CellResult(Frozen):
    id: str
    commit: str
    artifact: str | None = None
    """For a cell that names an artefact, the hash that it was gated by."""
    required: bool
    status: Status
    reason: str = ""
    record: str | None = None
    flaky: bool = False
    """Whether the cell has both passed and failed."""
    waiver: Waiver | None = None

    @property
    def blocks(self) -> bool:
        return self.required and self.status != "pass" and not self.waiver

    @property
    def notes(self) -> list[str]:
        return [note for note, holds in (("optional", not self.required), ("flaky", self.flaky)) if holds]


class Gate(Frozen):
    verdict: Literal["pass", "fail"]
    summary: str
    cells: tuple[CellResult, ...]
    damaged: tuple[Damaged, ...]
