"""Whether there are hashed binaries of the recipe's backend, which need no more from a host than the recipe allows."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from harness.backends import BACKENDS
from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.checks.scope import CheckRule, Scope
from harness.parsers.device_names import is_gpu_backend
from harness.schema.build import Build, HostNeeds, as_numbers
from harness.schema.recipe import PORTABILITY_KEYS, Expectations

NAME, ARTIFACT, PORTABILITY = "build", "artifact", "portability"

_WITHOUT = {
    "libssl": "LLAMA_OPENSSL=OFF",
    "libcrypto": "LLAMA_OPENSSL=OFF",
    "libgomp": "GGML_OPENMP=OFF",
    "libcurl": "LLAMA_CURL=OFF",
}
_OLDER = "Build on an older system, such as a manylinux image, or raise expect.{}."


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


def check_portability(evidence: Evidence) -> Iterator[Outcome]:
    if (build := evidence.record.build) is None:
        return
    if build.needs is None:
        yield undecided(PORTABILITY, "what the binaries need is known only for ELF files that are not in an image")
    elif excess := list(_excess(build.needs, recipe_of(evidence).expect)):
        summary, hint = " and ".join(each for each, _ in excess), " ".join(each for _, each in excess)
        yield failed(PORTABILITY, "runtime-environment", f"the binaries need {summary}", hint)
    else:
        yield passed(PORTABILITY, f"they need {build.needs.describe()}")


def _excess(needs: HostNeeds, expect: Expectations) -> Iterator[tuple[str, str]]:
    for name, key, found in (("glibc", "max_glibc", needs.glibc), ("GLIBCXX", "max_glibcxx", needs.glibcxx)):
        if (limit := getattr(expect, key)) and found and as_numbers(found) > as_numbers(limit):
            yield f"{name} {found}, where {limit} is the limit", _OLDER.format(key)
    if expect.libraries is None:
        return
    patterns = [pattern for each in expect.libraries for pattern in (each, f"{each}.*")]
    if extra := [name for name in needs.beyond_the_runtimes if not any(fnmatchcase(name, p) for p in patterns)]:
        options = dict.fromkeys(option for stem, option in _WITHOUT.items() if any(n.startswith(stem) for n in extra))
        without = f"Build with {' and '.join(options)}, or add" if options else "Add"
        yield ", ".join(extra), f"{without} what the target machines have to expect.libraries."


def _has_hash(scope: Scope) -> bool:
    return bool(scope.has_binaries and scope.recipe.artifact and scope.recipe.artifact.sha256)


def _has_limits(scope: Scope) -> bool:
    return scope.has_binaries and any(getattr(scope.recipe.expect, key) is not None for key in PORTABILITY_KEYS)


ROWS = (
    CheckRule(NAME, "build", check_build, lambda scope: scope.runs or scope.kind == "build"),
    CheckRule(ARTIFACT, "build", check_artifact, _has_hash),
    CheckRule(PORTABILITY, "build", check_portability, _has_limits),
)
