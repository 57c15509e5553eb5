"""What `audit`, `bundle`, `clean`, `self-test` and `doctor` print."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from harness.backends import BackendName
from harness.schema.base import Frozen
from harness.schema.build import Host
from harness.schema.results import Check, Reason, Verdict

AuditResult = Literal["sound", "altered", "untrusted", "judged otherwise", "unfinished"]
TrialResult = Literal["as expected", "wrong", "inconclusive", "does not apply", "not run"]
CacheKind = Literal["build", "source", "derived", "history", "pack", "bundle"]


class Audit(Frozen):
    id: str
    verdict: Verdict
    """The record's own. A sound record may be of a failure."""
    result: AuditResult
    problems: tuple[str, ...] = ()
    derived: tuple[str, ...] = ()
    """The checks that were judged again. The others are as the record states them."""
    lacks: tuple[str, ...] = ()
    """The checks that a pass needs today, and that the harness which wrote it did not have."""
    signed_by: str | None = None
    artifact: Literal["passed", "not passed", "another", "no hash"] | None = None
    """With --artifact: whether this run verified that very file, and passed."""
    verified_with: tuple[str, ...] = ()
    """The archives that make one artifact with that file."""


class Audits(Frozen):
    """What `audit` prints for several runs."""

    runs: tuple[Audit, ...]


class Manifest(Frozen):
    """It lies within a bundle."""

    platform: str
    python: str
    recipes: tuple[str, ...]
    files: dict[str, str]
    """The SHA-256 of each part."""


class Bundle(Manifest):
    path: str
    bytes: int
    sha256: str


class CacheEntry(Frozen):
    name: str
    kind: CacheKind
    path: str
    bytes: int
    modified: datetime
    model: str | None = None
    """The repository or file that a derived entry holds."""
    state: Literal["kept", "removed", "in use"] = "kept"
    set_aside: tuple[str, ...] = ()
    """Where the models and edited sources of a removed folder are now."""


class Trial(Frozen):
    """The recipe as it is, or one control."""

    name: str
    expected: str
    result: TrialResult
    detail: str
    record: str | None = None


class Distance(Frozen):
    """The part of one case of the arithmetic witness that came closest to its limit."""

    case: str
    part: str
    error: float | None
    """The normalised mean squared error against the CPU. Null for logits that are not finite, or are all equal."""
    tolerance: float
    is_within: bool
    """The mean of few tokens scatters, so it may be somewhat above the tolerance."""


class SelfTest(Frozen):
    recipe: str
    verdict: Verdict
    exit_code: int
    trials: tuple[Trial, ...]
    witnesses: tuple[Check, ...]
    distances: tuple[Distance, ...]
    archive: str | None = None


class Finding(Frozen):
    """One thing that building or running needs."""

    name: str
    needed_to: Literal["build", "run"]
    status: Literal["ok", "missing", "unknown"]
    detail: str = ""
    hint: str = ""
    reason: Reason | None = Field(default=None, exclude=True)
    """Set for the causes that a build acts on. It is not printed."""


class Readiness(Frozen):
    recipe: str
    backend: BackendName
    can_build: bool
    can_run: bool | None
    """Null if that cannot be told without the build tools."""
    findings: tuple[Finding, ...]


class Diagnosis(Frozen):
    host: Host
    recipes: tuple[Readiness, ...]
