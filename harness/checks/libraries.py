"""Whether the code that ran is the code that was hashed."""

from collections.abc import Mapping
from pathlib import PurePath

from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.parsers.failure_rule import findings
from harness.parsers.lines import Line
from harness.parsers.rules.starting import HOST, NO_TOOLKIT_LIBRARY
from harness.schema.record import Record

_NAME = "libraries"
_HINT = "Remove the other build from LD_LIBRARY_PATH, LD_PRELOAD, DYLD_LIBRARY_PATH and GGML_BACKEND_PATH."


def judge_libraries(loaded: Mapping[str, str] | None, hashed: Mapping[str, str], backend: str | None) -> Outcome:
    """`loaded` has the hash of each llama.cpp file in the running process, by path. `backend` holds the weights."""
    if not loaded:
        return undecided(_NAME, "the files that the program had loaded could not be listed")
    known = set(hashed.values())
    if strangers := [path for path, digest in loaded.items() if digest not in known]:
        summary = f"the run loaded {', '.join(strangers[:3])}, which is not among this build's hashed files"
        return failed(_NAME, "runtime-environment", summary, _HINT)
    # Under another file name, a preloaded library takes the place of ours without showing above.
    for core in ("libllama.", "libggml.", "libggml-base.", "libggml-cpu", f"libggml-{backend}"):
        if any(name.startswith(core) for name in hashed) and not any(PurePath(p).name.startswith(core) for p in loaded):
            return failed(_NAME, "runtime-environment", f"the run did not load this build's {core.rstrip('.')}", _HINT)
    return passed(_NAME, f"the {len(loaded)} llama.cpp files in the process are the hashed ones")


def judge_own_libraries(loaded: Mapping[str, str] | None, record: Record | None, backend: str | None) -> Outcome:
    """Without a build, the files are hashed as they are. An archive must not lean on equal files elsewhere."""
    if gone := [path for path, digest in (loaded or {}).items() if digest == "deleted" and not record]:
        return undecided(_NAME, f"{gone[0]} cannot be hashed: it was replaced after the program had loaded it")
    if loaded and not record:
        return passed(_NAME, f"the {len(loaded)} llama.cpp files in the process are hashed")
    hashed, artifact = record.build.files if record and record.build else {}, record and record.artifact
    outcome = judge_libraries(loaded, hashed, backend)
    if outcome.check.status == "pass" and loaded and artifact and artifact.kind in ("archive", "wheel"):
        for outside in (path for path in loaded if artifact.cache_name not in PurePath(path).parts):
            summary = f"the run loaded {outside} from outside {artifact.name}, which another host would not have"
            hint = "Build with CMAKE_INSTALL_RPATH=$ORIGIN and CMAKE_BUILD_WITH_INSTALL_RPATH=ON."
            return failed(_NAME, "runtime-environment", summary, hint)
    return outcome


def judge_load_errors(errors: Mapping[str, str], record: Record | None) -> Outcome | None:
    if not (errors and record):
        return None
    name, error = next(iter(errors.items()))
    known = next(findings(HOST, Line(name, 0, error)), None)
    hint = known.failure("run").hint if known else "Take all of the ggml libraries from one build for this system."
    if record.subject == "archive" and known and known.rule is NO_TOOLKIT_LIBRARY:
        hint = f"If the release has a second archive with that library, give it to --bin-dir too. Otherwise: {hint}"
    others = f"; nor do {len(errors) - 1} more" if len(errors) > 1 else ""
    return failed(_NAME, "runtime-environment", f"{name} does not load: {error}{others}", hint)
