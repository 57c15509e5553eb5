"""Whether the binaries need more from a host than the recipe allows."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.schema.build import HostNeeds
from harness.schema.recipe import PORTABILITY_KEYS, Expectations, Recipe

NAME = "portability"
# The parts of glibc, and the compiler's runtime. The limits on versions cover these.
_RUNTIMES = (
    *(f"lib{name}.so.*" for name in ("c", "m", "mvec", "dl", "rt", "util", "pthread", "resolv", "gcc_s", "stdc++")),
    *("ld-linux*", "ld64.so.*"),
)
_WITHOUT = {
    "libssl": "LLAMA_OPENSSL=OFF",
    "libcrypto": "LLAMA_OPENSSL=OFF",
    "libgomp": "GGML_OPENMP=OFF",
    "libcurl": "LLAMA_CURL=OFF",
}
_OLDER = "Build on an older system, such as a manylinux image, or raise expect.{}."


def as_numbers(version: str) -> tuple[int, ...]:
    numbers = tuple(map(int, version.split(".")))
    return numbers + (0,) * (4 - len(numbers))


def has_limits(recipe: Recipe) -> bool:
    return any(getattr(recipe.expect, key) is not None for key in PORTABILITY_KEYS)


def beyond_the_runtimes(needs: HostNeeds) -> list[str]:
    return [name for name in needs.libraries if not any(fnmatchcase(name, each) for each in _RUNTIMES)]


def describe(needs: HostNeeds) -> str:
    versions = (
        f"{name} {version}" for name, version in (("glibc", needs.glibc), ("GLIBCXX", needs.glibcxx)) if version
    )
    return ", ".join([needs.machine, *versions, *beyond_the_runtimes(needs)])


def check_portability(evidence: Evidence) -> Iterator[Outcome]:
    if (build := evidence.record.build) is None:
        return
    if build.needs is None:
        yield undecided(NAME, "what the binaries need is known only for ELF files that are not in an image")
    elif excess := list(_excess(build.needs, recipe_of(evidence).expect)):
        summary, hint = " and ".join(each for each, _ in excess), " ".join(each for _, each in excess)
        yield failed(NAME, "runtime-environment", f"the binaries need {summary}", hint)
    else:
        yield passed(NAME, f"they need {describe(build.needs)}")


def _excess(needs: HostNeeds, expect: Expectations) -> Iterator[tuple[str, str]]:
    for name, key, found in (("glibc", "max_glibc", needs.glibc), ("GLIBCXX", "max_glibcxx", needs.glibcxx)):
        if (limit := getattr(expect, key)) and found and as_numbers(found) > as_numbers(limit):
            yield f"{name} {found}, where {limit} is the limit", _OLDER.format(key)
    if expect.libraries is None:
        return
    patterns = [pattern for each in expect.libraries for pattern in (each, f"{each}.*")]
    if extra := [name for name in beyond_the_runtimes(needs) if not any(fnmatchcase(name, p) for p in patterns)]:
        options = dict.fromkeys(option for stem, option in _WITHOUT.items() if any(n.startswith(stem) for n in extra))
        without = f"Build with {' and '.join(options)}, or add" if options else "Add"
        yield ", ".join(extra), f"{without} what the target machines have to expect.libraries."
