"""A range of llama.cpp's history, in a cached clone. The place that it is fetched from is only read."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from harness.builds.git import UnavailableError, check_reachable, fetch, git
from harness.errors import StageError
from harness.redaction import hide_logins
from harness.system import cache
from harness.system.progress import Progress


@dataclass(frozen=True)
class History:
    clone: Path
    subjects: dict[str, str]
    """By commit, from the good one to the bad one, along first parents."""


def clone_for(place: str) -> Path:
    return cache.folder("histories") / f"history-{hashlib.sha256(os.fsencode(place)).hexdigest()[:12]}"


def history_between(place: str, good: str, bad: str, progress: Progress) -> History:
    """Fetch the history and list the commits from `good` to `bad`. The caller holds `cache.using` on the clone."""
    clone = clone_for(place)
    with cache.making(clone, progress):
        _fetch(place, clone, progress)
    good, bad = (_resolve(name, clone, place) for name in (good, bad))
    listing = _git_in(clone, "log", "--first-parent", "--reverse", "--format=%H %s", f"{good}..{bad}", "--")
    later = dict(re.findall(r"^([0-9a-f]{40}) (.*)$", listing, re.MULTILINE))
    if bad not in later or _git_in(clone, "rev-list", "-1", f"{bad}..{good}", "--").strip():
        hint = "Check that --good is the older one. A shallow clone needs `git fetch --unshallow`."
        raise StageError("source", "source", f"{good[:12]} is not an ancestor of {bad[:12]}", hint)
    _check_first_parent(good, next(iter(later)), clone)
    return History(clone, {good: _git_in(clone, "log", "-1", "--format=%s", good).strip(), **later})


def _git_in(clone: Path, *args: str) -> str:
    """Run git in the clone. Naming the repository lets git read a clone that another user of the cache made."""
    return git("--git-dir", ".", *args, cwd=clone)


def _check_first_parent(good: str, oldest: str, clone: Path) -> None:
    """Refuse a good commit on a side branch: it does not show that the commits before its merge are good."""
    fork = _git_in(clone, "log", "-1", "--format=%P", oldest, "--")[:40].strip()
    if fork != good:
        summary = f"{good[:12]} was merged in from a side branch, and is not on the first-parent line of --bad"
        hint = f"Give a --good from that line, such as {(fork or oldest)[:12]}, or a --bad from the side branch."
        raise StageError("source", "source", summary, hint)


def _fetch(place: str, clone: Path, progress: Progress) -> None:
    refs = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", "+HEAD:refs/theirs/HEAD")
    try:
        git("init", "--quiet", "--bare", "--template=", "--object-format=sha1", clone, cwd=clone.parent)
        check_reachable(place, cwd=clone)
        with progress.step(f"Fetching the history from {hide_logins(place)}") as advance:
            fetch(place, refs, "--prune", "--update-shallow", cwd=clone, advance=advance)
        _git_in(clone, "symbolic-ref", "HEAD", "refs/theirs/HEAD")
    except UnavailableError as error:
        hint = "Give a git URL or a clone with --source."
        raise StageError("source", "source", hide_logins(f"{place}: {error}"), hint) from None


def _resolve(name: str, clone: Path, place: str) -> str:
    try:
        return _git_in(clone, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip()
    except UnavailableError:
        hint = "Give a commit, tag, branch or pin that a branch or tag of --source leads to."
        raise StageError("source", "source", f"{hide_logins(place)} has no commit {name}", hint) from None
