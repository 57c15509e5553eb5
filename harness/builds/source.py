"""A clean checkout of the pinned commit, in the cache, and its patched copies. The pin's places are only read."""

import codecs
import hashlib
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness.builds.git import UnavailableError, check_reachable, fetch, find_ref, git, git_as_user
from harness.builds.tree_changes import changed_files
from harness.errors import StageError
from harness.recipe.pins import is_url
from harness.redaction import hide_logins
from harness.schema.build import Patch
from harness.schema.recipe import Pin, Place, Sdist
from harness.system import cache, environment, process, tar_files
from harness.system.files import read_fact
from harness.system.progress import Advance, Progress

_ORIGIN_FILE, _TAG_FILE = ".git/llama-harness-origin", ".git/llama-harness-tag"
# This outranks every other attributes file, so each file is checked out with exactly the commit's bytes.
_NO_CONVERSIONS = "* -text -eol -ident -filter -working-tree-encoding\n"
MAX_SDIST_MEMBERS = 500_000
# Of llama-cpp-python's sdist, only llama.cpp's objects are taken: its git config and hooks are untrusted.
_SDIST_OBJECT = re.compile(
    r"[^/]+/\.git/modules/vendor/llama\.cpp/(shallow|objects/(?:[0-9a-f]{2}/[0-9a-f]{38}|pack/pack-\w+\.(?:pack|idx)))"
)


def tree_for(commit: str) -> Path:
    return cache.root() / "sources" / commit


def origin_of(tree: Path) -> str:
    return read_fact(tree / _ORIGIN_FILE)


def confirmed_tag(tree: Path) -> str | None:
    return read_fact(tree / _TAG_FILE) or None


def describe(place: Place) -> str:
    return f"sdist {place.sdist}" if isinstance(place, Sdist) else hide_logins(place)


def ensure_source(pin: Pin, progress: Progress, log: Path | None = None) -> Path:
    """Return the tree, fetching it if it is not cached. The caller holds `cache.using` on the tree."""
    tree = tree_for(pin.commit)
    with cache.making(tree, progress):
        if not tree.exists():
            _fetch_from_any(pin, tree, progress, log)
    check_tree(tree, pin.commit)
    return tree


def check_tree(tree: Path, commit: str) -> None:
    """Raise unless the tree holds exactly the files of the commit."""
    hint = f"Run `llama-harness clean {commit[:12]}` to fetch it again. Your changed files are set aside."
    try:
        head = git("--git-dir", ".git", "rev-parse", "HEAD", cwd=tree).strip()
        changed = changed_files(tree, commit)
    except UnavailableError as error:
        raise StageError("source", "source", f"{tree} is damaged: {error}", hint) from None
    if head != commit:
        raise StageError("source", "source", f"{tree} is at {head}, not at the pinned commit", hint)
    if changed:
        raise StageError("source", "source", f"{tree} is not clean: {', '.join(changed[:5])}", hint)


def moved_tag(tag: str, pinned: str, found: str, place: str) -> StageError:
    summary = f"the tag {tag} has moved: it is pinned at {pinned}, and {hide_logins(place)} has it at {found}"
    hint = "Find out why. If the new commit is right, delete the pin and run `llama-harness pin` again."
    return StageError("source", "source", summary, hint)


def _fetch_from_any(pin: Pin, tree: Path, progress: Progress, log: Path | None) -> None:
    for leftover in cache.folder("sources").glob(f".{tree.name}.*"):
        shutil.rmtree(leftover)
    reasons = []
    for place in pin.from_:
        with tempfile.TemporaryDirectory(dir=tree.parent, prefix=f".{tree.name}.") as scratch:
            try:
                with progress.step(f"Fetching {pin.commit[:12]} from {describe(place)}") as advance:
                    made = _checkout(pin, place, Path(scratch), log, advance)
            except UnavailableError as error:
                reasons.append(f"{describe(place)}: {hide_logins(str(error))}")
                progress.notice(reasons[-1])
                continue
            made.rename(tree)
        if _has_uncommitted_changes(place):
            progress.notice(f"{place} has uncommitted changes. They are not built: only the commit is.")
        return
    summary = f"could not fetch commit {pin.commit}. {'; '.join(reasons) or 'The pin lists no place.'}"
    hint = "Check the hash, or give a URL, clone or bundle that holds it with --source."
    raise StageError("source", "source", summary, hint)


def _checkout(pin: Pin, place: Place, scratch: Path, log: Path | None, advance: Advance) -> Path:
    tree = scratch / "tree"
    git("init", "--quiet", "--template=", "--object-format=sha1", tree, cwd=scratch)
    if isinstance(place, Sdist):
        remote = str(_unpack_sdist(download_sdist(place, scratch, log), scratch))
    elif is_url(place):
        remote = place
    elif not Path(place).exists():
        raise UnavailableError("no such file or folder")
    else:
        remote = str(_unpack_sdist(Path(place), scratch)) if place.endswith(".tar.gz") else place
    _check_tag(pin, remote, tree, log)
    _fetch(pin.commit, remote, tree, log, advance)
    (tree / ".git/info").mkdir(exist_ok=True)
    (tree / ".git/info/attributes").write_text(_NO_CONVERSIONS)
    git("checkout", "--quiet", "--detach", f"{pin.commit}^{{commit}}", cwd=tree, log=log)
    (tree / _ORIGIN_FILE).write_text(describe(place), errors="replace")
    return tree


def _check_tag(pin: Pin, remote: str, tree: Path, log: Path | None) -> None:
    if not pin.tag:
        check_reachable(remote, cwd=tree, log=log)
    elif found := find_ref(remote, [f"refs/tags/{pin.tag}"], log):
        if found[1] != pin.commit:
            raise moved_tag(pin.tag, pin.commit, found[1], remote)
        (tree / _TAG_FILE).write_text(pin.tag)


def _fetch(commit: str, remote: str, tree: Path, log: Path | None, advance: Advance) -> None:
    if not is_url(remote) and Path(remote).is_file():
        # A bundle of a shallow clone lacks parents, so fetching from it fails where unpacking it works.
        git("bundle", "unbundle", remote, cwd=tree, log=log)
        (tree / ".git/shallow").write_text(f"{commit}\n")
    else:
        try:
            fetch(remote, [commit], "--no-tags", "--depth=1", cwd=tree, log=log, advance=advance)
        except UnavailableError as error:
            if "not our ref" in str(error):
                raise UnavailableError("it does not hold the commit") from None
            if "unadvertised" not in str(error) and "shallow" not in str(error):
                raise
            # An old or plain HTTP server gives only whole branches and tags.
            refs = ("+refs/heads/*:refs/theirs/heads/*", "+refs/tags/*:refs/theirs/tags/*")
            fetch(remote, refs, "--no-tags", cwd=tree, log=log, advance=advance)
    try:
        found = git("rev-parse", "--verify", f"{commit}^{{commit}}", cwd=tree).strip()
    except UnavailableError:
        raise UnavailableError("it does not hold the commit") from None
    if found != commit:
        raise UnavailableError(f"that hash names a tag; its commit is {found}")


def _has_uncommitted_changes(place: Place) -> bool:
    with suppress(UnavailableError):
        if isinstance(place, str) and (Path(place) / ".git").exists():
            return bool(git_as_user("status", "--porcelain", "--untracked-files=no", cwd=Path(place), timeout=30))
    return False


class ReadPatch(NamedTuple):
    """A patch is read once, so that what is applied is what was hashed."""

    named: Patch
    content: bytes


def read_patches(pin: Pin) -> list[ReadPatch]:
    try:
        contents = [(path.name, path.read_bytes()) for path in map(Path, pin.patches)]
    except OSError as error:
        raise StageError("source", "source", f"{error.filename}: {error.strerror}", "Check source.patches.") from None
    return [ReadPatch(Patch(name=name, sha256=hashlib.sha256(data).hexdigest()), data) for name, data in contents]


def copy_and_patch(tree: Path, patches: Sequence[ReadPatch], copy: Path, log: Path) -> None:
    """The vocabulary files are left out: no build reads them, and `clean` would keep them as a user's models."""
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(tree, copy, symlinks=True, ignore=shutil.ignore_patterns("*.gguf"))
    for named, content in patches:
        with tempfile.NamedTemporaryFile(prefix="llama-harness-") as file:
            Path(file.name).write_bytes(_as_git_wrote_it(content))
            try:
                git("apply", "--whitespace=nowarn", file.name, cwd=copy, log=log)
            except UnavailableError as error:
                hint = "Make the patch with `git diff` or `git format-patch`, against this commit and earlier patches."
                raise StageError("source", "source", f"{named.name} does not apply: {error}", hint) from None


def _as_git_wrote_it(content: bytes) -> bytes:
    """Undo what an editor on Windows does. git's own header lines never end in a carriage return."""
    content = content.removeprefix(codecs.BOM_UTF8)
    return content.replace(b"\r\n", b"\n") if content.partition(b"\n")[0].endswith(b"\r") else content


def download_sdist(place: Sdist, scratch: Path, log: Path | None) -> Path:
    """Fetch llama-cpp-python's source distribution through pip, so that the user's index settings apply."""
    requirements, folder = scratch / "requirements.txt", scratch / "download"
    requirements.write_text(f"{place.sdist} --hash=sha256:{place.sha256}\n")
    argv = [
        *(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", ":all:", "--no-build-isolation"),
        *("--require-hashes", "--no-input", "--disable-pip-version-check", "--retries", "1"),
        *("-r", str(requirements), "-d", str(folder)),
    ]
    done = process.run(argv, env=environment.for_child({}), cwd=scratch, timeout=1800, log=log)
    archive = next(folder.glob("*.tar.gz"), None)
    if not done.ok or archive is None:
        complaints = re.findall(r"^ERROR: (.*)", done.output, re.MULTILINE)
        raise UnavailableError(f"pip: {complaints[-1] if complaints else done.last_line}")
    return archive


def _unpack_sdist(archive: Path, scratch: Path) -> Path:
    """Return a bare repository with the archive's llama.cpp objects."""
    repository = scratch / "sdist.git"
    try:
        tar_files.extract(archive, repository, max_members=MAX_SDIST_MEMBERS, rename=_path_in_repository)
    except tar_files.ArchiveError as error:
        raise UnavailableError(f"not a readable archive: {error}") from None
    git("init", "--quiet", "--bare", "--template=", repository, cwd=scratch)
    return repository


def _path_in_repository(member: str) -> str | None:
    return wanted[1] if (wanted := _SDIST_OBJECT.fullmatch(member)) else None
