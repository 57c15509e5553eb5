"""What a scheduler takes and returns. It runs a whole command on another machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from harness.schema.matrix import Traits
from harness.schema.results import Reason

Ending = Literal["exited", "refused", "timed out", "out of memory", "lost", "unknown"]
"""`lost` means that the machine or the scheduler ended the job, which says nothing about its command.
`unknown` means that the scheduler no longer lists the job, which may have finished."""


@dataclass(frozen=True)
class Job:
    """One `llama-harness` command to run on another machine."""

    name: str
    argv: tuple[str, ...]
    needs_gpu: bool
    traits: Traits
    bytes_per_core: int = 2 << 30
    """The memory that each compiler process needs."""
    model_bytes: int = 0


@dataclass(frozen=True)
class JobResult:
    job: Job
    ending: Ending
    detail: str
    """A sentence about the ending, in the scheduler's terms."""
    stdout: Path | None = None
    stderr: Path | None = None
    reason: Reason | None = None
    """Set if the ending is `lost` or `unknown`."""


class Scheduler(Protocol):
    def run(self, jobs: Sequence[Job]) -> Iterator[JobResult]:
        """Yield each job's result as it ends, with its run's folder in place. Jobs that are left over are cancelled."""
