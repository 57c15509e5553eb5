"""What `explain` returns."""

from pydantic import Field

from harness.schema.base import Frozen
from harness.schema.offload import Offload
from harness.schema.results import Failure, Verdict


class Explanation(Frozen):
    offload: Offload
    failure: Failure | None
    verdict: Verdict = Field(exclude=True)
    doubt: str | None = Field(default=None, exclude=True)
    """Why the verdict is inconclusive."""
    failed_tries: tuple[Failure, ...] = ()
    """For a pass, the latest of the earlier starts that failed with other settings."""
