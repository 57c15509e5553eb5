"""A build of the recipe's commit, made now or taken from the cache."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.schema.record import SubjectKind
from harness.subjects.base import Installation, Request
from harness.system.progress import Progress


class SourceBuild:
    kind: SubjectKind = "source"

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        from harness.builds.cached_build import built  # imports cmake, which lists its thousands of files

        with built(request.recipe, request.programs, request.logs, progress, will_run=request.will_run) as binaries:
            yield Installation(binaries)
