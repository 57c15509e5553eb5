"""Whether there are hashed binaries of the recipe's backend."""

from collections.abc import Iterator

from harness.backends import BACKENDS
from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed
from harness.parsers.library_names import is_gpu_backend
from harness.schema.build import Build

NAME, ARTIFACT = "build", "artifact"


def check_build(evidence: Evidence) -> Iterator[Outcome]:
    record, build = evidence.record, evidence.record.build
    if not (build and build.files):
        return
    # A run that expects an offload shows a missing backend by itself, with its log as evidence.
    will_show = record.kind != "build" and recipe_of(evidence).expected_offload != "none"
    if record.artifact and record.artifact.kind in ("wheel", "python") and _lacks_backend(build):
        yield _wheel_without_backend(record.artifact.name, build)
    elif build.pack:
        yield passed(NAME, f"the pack's {len(build.files)} files have their build's hashes")
    elif record.source:
        yield passed(NAME, "reused: its files have their hashes" if build.reused else "built")
    elif _lacks_backend(build) and not will_show:
        hint = "Use the recipe of the backend that they were built for."
        yield failed(NAME, "device", f"these binaries have no {build.backend} backend", hint)
    else:
        yield passed(NAME, f"hashed {len(build.files)} files that were built elsewhere")


def check_artifact(evidence: Evidence) -> Iterator[Outcome]:
    found, named = evidence.record.artifact, recipe_of(evidence).artifact
    if found and named and found.sha256 != named.sha256:
        summary = f"{found.name} has the hash {found.sha256}, and artifact.sha256 is {named.sha256}"
        yield failed(ARTIFACT, "source", summary, "Get the right file, or change artifact.sha256.")
    elif found:
        yield passed(ARTIFACT, f"{found.name} has the recipe's hash")


def _wheel_without_backend(name: str, build: Build) -> Outcome:
    others = sorted({each.partition(".")[0] for each in build.files if is_gpu_backend(each)})
    summary = f"{name} has no {build.backend} backend: it {f'has {others[0]}' if others else 'is CPU-only'}"
    hint = (
        f'Build it with CMAKE_ARGS="-D{BACKENDS[build.backend].switch}=ON" and pip\'s --no-cache-dir, since pip '
        "otherwise reuses a wheel that it built before. A recipe with `build.wheel: true` does that."
    )
    return failed(NAME, "device", summary, hint)


def _lacks_backend(build: Build) -> bool:
    """Whether a build of shared libraries has none for its backend. A static build does not show it."""
    libraries = [name for name in build.files if name.startswith("libggml-")]
    return bool(libraries) and not any(name.startswith(f"libggml-{build.backend}") for name in libraries)
