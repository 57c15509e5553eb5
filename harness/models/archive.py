"""Unpack a model's tar archive into plain files."""

import os
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from harness.errors import bad_model
from harness.models.derived import Made, hash_shown, made, need_room
from harness.schema.model import LineageStep
from harness.system import files, tar_files
from harness.system.progress import Progress

MAX_MEMBERS = 10_000


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) != b"GGUF" and tar_files.is_tar(path)


def unpacked(path: Path, progress: Progress) -> AbstractContextManager[Made]:
    before = files.signature(path)

    def make(folder: Path) -> None:
        room = partial(need_room, folder, purpose=f"unpacking {path.name}")
        try:
            with progress.step(f"Unpacking {path.name}"):
                tar_files.extract(path, folder, max_members=MAX_MEMBERS, need_room=room)
                _replace_links(folder)
        except tar_files.ArchiveError as error:
            hint = "Download it again, or pack the files themselves, with relative names: tar -chf model.tar model"
            raise bad_model(f"{path} is refused: {error!s:.300}", hint) from None
        if files.signature(path) != before:
            raise bad_model(f"{path} changed while it was unpacked", "Run again, and do not change it during the run.")

    return made(LineageStep(step="unpack", inputs={path.name: hash_shown(path, progress)}), make, progress)


def _replace_links(folder: Path) -> None:
    """The cache moves files one by one, which would leave a link without its target."""
    for path in list(folder.rglob("*")):
        if not (name := str(path.relative_to(folder))).isprintable():
            raise tar_files.ArchiveError(f"{name!r} is not an ordinary name")
        if path.is_symlink():
            if not (target := Path(os.path.realpath(path))).is_file():
                raise tar_files.ArchiveError(f"{name!r} is a link to no file inside the archive")
            path.unlink()
            path.hardlink_to(target)
