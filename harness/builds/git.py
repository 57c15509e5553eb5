"""git, run so that it never prompts, never hangs, and ignores settings that would change a checkout."""

import re
import shutil
from pathlib import Path

from harness.errors import PrerequisiteError
from harness.system import environment, process
from harness.system.progress import Advance

PROBE_SECONDS = 8

_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "LC_ALL": "C",
}
_SETTINGS = (
    *("core.autocrlf=false", "core.eol=lf", "core.attributesFile=/dev/null", "core.hooksPath=/dev/null"),
    *("core.fsmonitor=false", "gc.auto=0", "maintenance.auto=false", "fetch.recurseSubmodules=false"),
    *("http.lowSpeedLimit=1000", "http.lowSpeedTime=30", "protocol.ext.allow=never"),
)


class UnavailableError(Exception):
    """A place cannot give what was asked of it. The next one may."""


def git(
    *args: str | Path, cwd: Path, timeout: float = 3600, log: Path | None = None, advance: Advance | None = None
) -> str:
    if not shutil.which("git"):
        raise PrerequisiteError("git is not installed", "Install git, or verify ready binaries with --bin-dir.")
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    # Without this flag `git status` rewrites the index, which is a write to a clone and makes CMake run again.
    argv = ["git", "--no-optional-locks", *settings, *args]
    env = environment.for_child(_NO_PROMPTS)
    done = process.run(argv, env=env, cwd=cwd, timeout=timeout, log=log, watch=advance and _watcher(advance))
    if done.stopped:
        raise UnavailableError(f"no answer within {timeout:g} s")
    if not done.ok:
        complaint = re.search(r"^(?:fatal|error): (.*)", done.output, re.MULTILINE)
        raise UnavailableError(complaint[1].strip() if complaint else done.last_line)
    return done.output


def _watcher(advance: Advance) -> process.Watch:
    def watch(output: str) -> None:
        for done, total in re.findall(r"Receiving objects: +\d+% \((\d+)/(\d+)\)", output)[-1:]:
            advance(int(done), int(total))

    return watch


def list_refs(place: str, *patterns: str, cwd: Path, log: Path | None = None) -> dict[str, str]:
    """The commits that a place's refs lead to. This is also the quick test of whether it can be reached."""
    output = git("ls-remote", "--", place, *patterns, cwd=cwd, timeout=PROBE_SECONDS, log=log)
    refs = {name: commit for commit, name in re.findall(r"^([0-9a-f]{40})\t(\S+)$", output, re.MULTILINE)}
    return {name: refs.get(f"{name}^{{}}", commit) for name, commit in refs.items() if not name.endswith("^{}")}


def tag_patterns(tag: str) -> tuple[str, str]:
    """An annotated tag is listed twice; the second entry has the commit."""
    return f"refs/tags/{tag}", f"refs/tags/{tag}^{{}}"
