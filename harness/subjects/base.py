"""What is verified: a build from source, a folder or an archive. A subject supplies the programs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from harness.builds.binaries import Binaries
from harness.schema.recipe import Recipe
from harness.schema.record import Record, SubjectKind
from harness.system.progress import Progress


class Installation(NamedTuple):
    binaries: Binaries
    built_by: Record | None = None
    """The record of the build, if the binaries came in a pack."""


class Request(NamedTuple):
    recipe: Recipe
    programs: Sequence[str]
    """What is needed beside llama-cli."""
    logs: Path
    will_run: bool = True


class Subject(Protocol):
    @property
    def kind(self) -> SubjectKind: ...

    def open(self, request: Request, progress: Progress) -> AbstractContextManager[Installation]:
        """Supply the programs. `clean` leaves them alone until the block ends."""
