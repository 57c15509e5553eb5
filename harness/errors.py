"""One error root. Each class carries its exit code; only the command line turns it into an exit."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` does not wait for pydantic
    from collections.abc import Iterable

    from harness.schema.results import Citation, Failure, FailureClass, Reason, Stage


class Exit(IntEnum):
    PASS = 0
    FAIL = 1
    USAGE = 2
    PREREQUISITE = 3
    INCONCLUSIVE = 4
    BUG = 70
    INTERRUPTED = 130


VERDICT_EXITS = {"pass": Exit.PASS, "fail": Exit.FAIL, "inconclusive": Exit.INCONCLUSIVE}


class HarnessError(Exception):
    """A problem that the user can fix. `hint` says how."""

    exit_code: int = Exit.FAIL

    def __init__(self, summary: str, hint: str = "", *, reason: Reason | None = None) -> None:
        super().__init__(summary)
        self.reason = reason
        self.summary = summary
        self.hint = hint


class UsageError(HarnessError):
    """A bad command line, recipe or record. Nothing was started."""

    exit_code = Exit.USAGE


class PrerequisiteError(HarnessError):
    """This host lacks a tool, or a place to write."""

    exit_code = Exit.PREREQUISITE


class StageError(HarnessError):
    """A stage failed, for a reason that has a failure class."""

    def __init__(
        self,
        class_: FailureClass,
        stage: Stage,
        summary: str,
        hint: str,
        evidence: Iterable[Citation] = (),
        *,
        reason: Reason | None = None,
    ) -> None:
        super().__init__(summary, hint, reason=reason)
        self.class_ = class_
        self.stage = stage
        self.evidence = tuple(evidence)

    @classmethod
    def from_failure(cls, failure: Failure, stage: Stage) -> StageError:
        return cls(failure.class_, stage, failure.summary, failure.hint, failure.evidence, reason=failure.reason)


def bad_model(summary: str, hint: str) -> StageError:
    return StageError("model-file", "model", summary, hint)


def host_error(error: OSError) -> PrerequisiteError:
    """A full disk or a read-only folder is this host's trouble, not a bug and not a verdict."""
    where = f": {error.filename}" if error.filename else ""
    return PrerequisiteError(
        f"{error.strerror or error}{where}",
        "Check free space and permissions. LLAMA_HARNESS_CACHE moves the cache, --logs the records, "
        "and TMPDIR temporary files.",
    )


def as_harness_error(error: HarnessError | OSError) -> HarnessError:
    return host_error(error) if isinstance(error, OSError) else error
