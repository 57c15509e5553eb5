"""`server.soak`."""

from harness.checks.evidence import Evidence
from harness.checks.scope import CheckRule
from harness.schema.soak import Soak

ROWS: tuple[CheckRule, ...] = ()


def soak_of(evidence: Evidence) -> Soak | None:
    return None
