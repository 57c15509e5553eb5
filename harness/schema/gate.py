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
    """For a cell that names an artefact, its hash. Empty if that is not known."""
    required: bool
    status: Status
    reason: str = ""
    record: str | None = None
    flaky: bool = False
    """Whether the cell has both passed and failed."""
    waiver: Waiver | None = None
    not_checked: tuple[str, ...] = ()
    """For a pass, the checks that were unavailable, and the settings whose files this host could not compare."""
    signed_by: str | None = None

    @property
    def caveat(self) -> str:
        return f"not checked: {', '.join(self.not_checked)}" if self.not_checked else ""

    @property
    def blocks(self) -> bool:
        return self.required and self.status != "pass" and not self.waiver

    @property
    def notes(self) -> list[str]:
        return [note for note, holds in (("optional", not self.required), ("flaky", self.flaky)) if holds]


class Gate(Frozen):
    verdict: Literal["pass", "fail"]
    summary: str
    signatures_checked: bool = False
    cells: tuple[CellResult, ...]
    damaged: tuple[Damaged, ...]
