"""Run git so that it never prompts or hangs, and so that the user's settings change nothing that is built or pinned.

`git` reads none of the user's settings. `git_as_user` reads them, for the credentials, proxies and URL rewrites that
reaching a place may need. It only lists refs and fetches objects, which their hashes prove.
"""

import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from harness.errors import PrerequisiteError
from harness.system import environment, process
from harness.system.files import raise_if_full
from harness.system.progress import Advance

PROBE_SECONDS = 8
_NO_REF = "refs/llama-harness/none"

_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
}
_NO_USER_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull, "GIT_ATTR_NOSYSTEM": "1"}
# Other GIT_* variables stay for `git_as_user`, because a credential helper may read any name, such as GIT_TOKEN.
_NOT_FOR_FETCHING = re.compile(r"GIT_(TRACE.*|TEST_.*|CURL_VERBOSE|QUARANTINE_PATH|ATTR_SOURCE|PROTOCOL|DEFAULT_.*)")
_SETTINGS = {
    "core.abbrev": "auto",
    "core.attributesFile": os.devnull,
    "core.fsmonitor": "false",
    "core.hooksPath": os.devnull,
    "core.quotePath": "true",
    "core.useReplaceRefs": "false",
    "fetch.recurseSubmodules": "false",
    "gc.auto": "0",
    "http.lowSpeedLimit": "1000",
    "http.lowSpeedTime": "30",
    "maintenance.auto": "false",
    "protocol.ext.allow": "never",
    "protocol.version": "2",
    "safe.bareRepository": "all",  # every repository is one that the user named, or the cache's
}
_FLAGS = [word for name, value in _SETTINGS.items() for word in ("-c", f"{name}={value}")]
_LOCAL_SERVER = ["git", *_FLAGS, "-c", "transfer.hideRefs=!refs", "-c", "transfer.hideRefs=!HEAD", "upload-pack"]


class UnavailableError(Exception):
    """A place cannot supply what was asked for. The pin's next place may."""


class _NoSuchRefError(UnavailableError):
    """The place answered, and does not have the ref."""


def git(*args: str | Path, cwd: Path, log: Path | None = None) -> str:
    """Run git without the user's settings, and return its stdout."""
    return _run(args, _without_user_settings(environment.for_child({})), cwd, 3600, log, None)


def git_as_user(
    *args: str | Path, cwd: Path, timeout: float = 3600, log: Path | None = None, advance: Advance | None = None
) -> str:
    """Run git with the user's settings, and return its stdout. With `advance`, the result includes stderr."""
    env = {name: value for name, value in environment.for_child({}).items() if not _NOT_FOR_FETCHING.fullmatch(name)}
    return _run(args, env, cwd, timeout, log, advance)


def build_environment(env: Mapping[str, str], tree: Path) -> dict[str, str]:
    """Return `env` for a build of `tree`. llama.cpp's CMake files run git, and compile its answers in."""
    settings = {**_SETTINGS, "safe.directory": str(tree.resolve())}  # a shared cache has other users' trees
    result = {**_without_user_settings(env), "GIT_CONFIG_COUNT": str(len(settings))}
    for index, (name, value) in enumerate(settings.items()):
        result |= {f"GIT_CONFIG_KEY_{index}": name, f"GIT_CONFIG_VALUE_{index}": value}
    return result


def check_reachable(place: str, *, cwd: Path, log: Path | None = None) -> None:
    """Raise `UnavailableError` within seconds if a place does not answer. `cwd` is a repository."""
    if _is_on_this_host(place, cwd):
        git_as_user("ls-remote", *_remote(place, cwd), "HEAD", cwd=cwd, timeout=PROBE_SECONDS, log=log)
    else:
        # ls-remote downloads every ref and filters them here. Only fetch tells the server which refs it wants.
        with suppress(_NoSuchRefError):
            git_as_user("fetch", "--no-tags", "--", place, _NO_REF, cwd=cwd, timeout=PROBE_SECONDS, log=log)


def find_ref(place: str, names: Sequence[str], log: Path | None = None) -> tuple[str, str] | None:
    """Return the first of these refs that a place has, with its commit. Raises `UnavailableError`."""
    with tempfile.TemporaryDirectory(prefix="llama-harness-") as folder:
        scratch = Path(folder)
        git("init", "--quiet", "--bare", "--template=", cwd=scratch)
        check_reachable(place, cwd=scratch, log=log)
        look_up = _list_ref if _is_on_this_host(place, scratch) else _fetch_ref
        return next(((name, commit) for name in names if (commit := look_up(place, name, scratch, log))), None)


def _list_ref(place: str, name: str, cwd: Path, log: Path | None) -> str | None:
    """An annotated tag is listed twice, and the second entry has the commit."""
    output = git_as_user("ls-remote", *_remote(place, cwd), name, f"{name}^{{}}", cwd=cwd, log=log)
    refs = {ref: commit for commit, ref in re.findall(r"^([0-9a-f]{40})\t(\S+)$", output, re.MULTILINE)}
    return refs.get(f"{name}^{{}}") or refs.get(name)


def _fetch_ref(place: str, name: str, cwd: Path, log: Path | None) -> str | None:
    """Fetch the ref's commit without its files, where the server allows that."""
    try:
        git_as_user("fetch", "--no-tags", "--depth=1", "--filter=tree:0", "--", place, name, cwd=cwd, log=log)
    except _NoSuchRefError:
        return None
    except UnavailableError as error:
        if "shallow" not in str(error):
            raise
        return _list_ref(place, name, cwd, log)  # a plain HTTP server
    return git("rev-parse", "--verify", "FETCH_HEAD^{commit}", cwd=cwd).strip()


def fetch(place: str, refs: Sequence[str], *options: str, cwd: Path, advance: Advance, log: Path | None = None) -> None:
    """Fetch refs or commits into the repository at `cwd`."""
    args = ("fetch", "--progress", "--no-write-fetch-head", *options, *_remote(place, cwd), *refs)
    git_as_user(*args, cwd=cwd, log=log, advance=advance)


def _url_of(place: str, cwd: Path) -> str:
    return git_as_user("ls-remote", "--get-url", "--", place, cwd=cwd, timeout=60).rstrip("\n")


def _is_on_this_host(place: str, cwd: Path) -> bool:
    return _url_of(place, cwd).startswith(("file://", "/"))


def _remote(place: str, cwd: Path) -> list[str]:
    """Return the arguments for a place. A local clone is served by a second git, which needs `_SETTINGS` too."""
    url = _url_of(place, cwd)
    is_local = url.startswith("file://") or (url.startswith("/") and Path(url).is_dir())
    return [f"--upload-pack={shlex.join(_LOCAL_SERVER)}", "--", place] if is_local else ["--", place]


def _without_user_settings(env: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in env.items() if not name.startswith("GIT_") or name == "GIT_EXEC_PATH"}
    return kept | _NO_USER_SETTINGS


def _run(
    args: process.Argv, env: Mapping[str, str], cwd: Path, timeout: float, log: Path | None, advance: Advance | None
) -> str:
    if not shutil.which("git"):
        raise PrerequisiteError("git is not installed", "Install git, or verify existing binaries with --bin-dir.")
    # Without this flag `git status` rewrites the index of the user's clone.
    argv = ["git", "--no-optional-locks", *_FLAGS, *args]
    # The ceiling keeps git from finding a repository, and its config, in a folder above `cwd`.
    env = {**env, **_NO_PROMPTS, "LC_ALL": "C", "GIT_CEILING_DIRECTORIES": str(cwd.resolve().parent)}
    with tempfile.TemporaryFile() as stderr:
        watch = watcher(r"Receiving objects: +\d+% \((\d+)/(\d+)\)", advance)
        done = process.run(
            argv, env=env, cwd=cwd, timeout=timeout, log=log, watch=watch, stderr=None if watch else stderr
        )
        stderr.seek(0)
        messages = stderr.read(1 << 20)
    if log and messages:
        with log.open("ab") as file:
            file.write(messages)
    if done.stopped:
        raise UnavailableError(f"no answer within {timeout:g} s")
    if not done.ok:
        text = done.output + messages.decode(errors="replace")
        raise_if_full(cwd, text)
        raise (_NoSuchRefError if "couldn't find remote ref" in text else UnavailableError)(_first_error(text))
    return done.output


def _first_error(text: str) -> str:
    error = re.search(r"^(?:fatal|error): (.*)", text, re.MULTILINE)
    return error[1].strip() if error else text.strip().rpartition("\n")[2]


def watcher(pattern: str, advance: Advance | None) -> process.Watch | None:
    """Report a program's progress. `pattern` finds the count that is done, and the total."""
    if advance is None:
        return None

    def watch(output: str) -> None:
        for done, total in re.findall(pattern, output)[-1:]:
            advance(int(done), int(total))

    return watch
