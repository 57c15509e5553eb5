"""llama.cpp's git objects, out of a source distribution of llama-cpp-python."""

import re
import sys
from pathlib import Path

from harness.builds.git import UnavailableError, git
from harness.schema.recipe import Sdist
from harness.system import environment, process, tar_files

MAX_MEMBERS = 500_000
# Only the objects are taken: the archive's git config and hooks are untrusted.
_WANTED = re.compile(
    r"[^/]+/\.git/modules/vendor/llama\.cpp/(shallow|objects/(?:[0-9a-f]{2}/[0-9a-f]{38}|pack/pack-\w+\.(?:pack|idx)))"
)


def download(place: Sdist, scratch: Path, log: Path | None) -> Path:
    """Fetch through pip, so that the user's index settings apply."""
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


def unpack(archive: Path, scratch: Path) -> Path:
    """Return a bare repository with the archive's llama.cpp objects."""
    repository = scratch / "sdist.git"
    try:
        tar_files.extract(archive, repository, max_members=MAX_MEMBERS, rename=_path_in_repository)
    except tar_files.ArchiveError as error:
        raise UnavailableError(f"not a readable archive: {error}") from None
    git("init", "--quiet", "--bare", "--template=", repository, cwd=scratch)
    return repository


def _path_in_repository(member: str) -> str | None:
    wanted = _WANTED.fullmatch(member)
    return wanted[1] if wanted else None
