"""A build of the recipe's commit, made now or taken from the cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from harness.features.artifacts.base import Installation, Request
from harness.schema.record import SubjectKind
from harness.system.progress import Progress


class SourceBuild:
    kind: SubjectKind = "source"
    artifact = None

    @contextmanager
    def open(self, request: Request, progress: Progress) -> Iterator[Installation]:
        from harness.builds.cached_build import built  # only a build from source needs all that this imports

        with built(request.recipe, request.programs, request.logs, progress, will_run=request.will_run) as binaries:
            if not request.recipe.build.wheel:
                yield Installation(binaries)
                return
            from harness.features.artifacts.binding import Wheel

            made, wheel = binaries.build, Wheel.of(binaries.wheel, None)
            with wheel.open(request, progress) as installed:
                own = installed.binaries.build
                build = made.model_copy(update={"files": own.files, "bin_dir": own.bin_dir, "needs": own.needs})
                yield installed._replace(binaries=replace(installed.binaries, source=binaries.source, build=build))
