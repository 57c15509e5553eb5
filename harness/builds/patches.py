"""Apply a recipe's patches to a copy of the pinned tree."""

import codecs
import hashlib
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.builds.git import UnavailableError, git
from harness.errors import StageError
from harness.schema.build import Patch
from harness.schema.recipe import Pin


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
                hint = (
                    "Make the patch with `git diff` or `git format-patch`, against this commit and the earlier patches."
                )
                raise StageError("source", "source", f"{named.name} does not apply: {error}", hint) from None


def _as_git_wrote_it(content: bytes) -> bytes:
    """Undo what an editor on Windows does. git's own header lines never end in a carriage return."""
    content = content.removeprefix(codecs.BOM_UTF8)
    return content.replace(b"\r\n", b"\n") if content.partition(b"\n")[0].endswith(b"\r") else content
