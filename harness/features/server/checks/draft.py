"""`server.draft`."""

from harness.checks.evidence import Evidence


def acceptance_of(evidence: Evidence) -> float | None:
    return None
