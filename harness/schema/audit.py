"""What `audit` prints."""

from typing import Literal

from harness.schema.base import Frozen
from harness.schema.results import Verdict

Result = Literal["sound", "altered", "untrusted", "judged otherwise", "unfinished"]


class Audit(Frozen):
    id: str
    verdict: Verdict
    """The record's own. A sound record may be of a failure."""
    result: Result
    problems: tuple[str, ...] = ()
    derived: tuple[str, ...] = ()
    """The checks that were judged again. The others are as the record states them."""
    lacks: tuple[str, ...] = ()
    """The checks that a pass needs today, and that the harness which wrote it did not have."""
    signed_by: str | None = None
    artifact: Literal["passed", "not passed", "another", "no hash"] | None = None
    """With --artifact: whether this run verified that very file, and passed."""
    verified_with: tuple[str, ...] = ()
    """The archives that make one artefact with that file."""


class Audits(Frozen):
    """What `audit` prints for several runs."""

    runs: tuple[Audit, ...]
