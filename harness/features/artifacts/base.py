"""What is verified: a build from source, or an artifact. A subject supplies the programs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from harness.builds.binaries import Binaries
from harness.schema.build import Artifact
from harness.schema.recipe import Recipe
from harness.schema.record import Record, SubjectKind
from harness.system.progress import Progress


class Installation(NamedTuple):
    binaries: Binaries
    built_by: Record | None = None
    """The record of the build, if the binaries came in a pack."""
    artifact: Artifact | None = None
    """The artifact, if it is known better now than before the subject was opened."""


class Request(NamedTuple):
    recipe: Recipe
    programs: Sequence[str]
    """What is needed beside the program that answers the prompt."""
    logs: Path
    will_run: bool = True
    """Whether a model will be run on the recipe's backend."""
    starts_programs: bool = True


class Subject(Protocol):
    @property
    def kind(self) -> SubjectKind: ...

    @property
    def artifact(self) -> Artifact | None:
        """The artifact with its hash, as it was when the subject was chosen. None for a build from source."""

    def open(self, request: Request, progress: Progress) -> AbstractContextManager[Installation]:
        """Supply the programs. `clean` leaves them alone until the block ends."""
