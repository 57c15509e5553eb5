"""Whether there are hashed binaries of the recipe's backend."""

from collections.abc import Iterator

from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed
from harness.schema.build import Build

NAME = "build"


def check_build(evidence: Evidence) -> Iterator[Outcome]:
    record, build = evidence.record, evidence.record.build
    if not (build and build.files):
        return
    # A run that expects an offload shows a missing backend by itself, with its log as evidence.
    will_show = record.kind != "build" and recipe_of(evidence).expected_offload != "none"
    if build.pack:
        yield passed(NAME, f"the pack's {len(build.files)} files have their build's hashes")
    elif record.source:
        yield passed(NAME, "reused: its files have their hashes" if build.reused else "built")
    elif _lacks_backend(build) and not will_show:
        hint = "Use the recipe of the backend that they were built for."
        yield failed(NAME, "device", f"these binaries have no {build.backend} backend", hint)
    else:
        yield passed(NAME, f"hashed {len(build.files)} files that were built elsewhere")


def _lacks_backend(build: Build) -> bool:
    """Whether a build of shared libraries has none for its backend. A static build does not show it."""
    libraries = [name for name in build.files if name.startswith("libggml-")]
    return bool(libraries) and not any(name.startswith(f"libggml-{build.backend}") for name in libraries)
