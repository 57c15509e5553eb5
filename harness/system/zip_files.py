"""Extract zip archives, which are untrusted data, by the rules of `tar_files`."""

import os
import shutil
import stat
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.system.tar_files import ArchiveError, make_link, new_folder, place_for, reporting_damage

_LONGEST_LINK = 4096


def names(archive: Path, max_members: int) -> Iterator[str]:
    with _reading(archive, max_members) as opened:
        yield from (name for name in map(_name_of, opened.infolist()) if not name.endswith("/"))


def extract(archive: Path, folder: Path, *, max_members: int, need_room: Callable[[int], None]) -> None:
    """Many zip programs drop the run bits, so every file gets them. Raises `ArchiveError`."""
    with new_folder(folder) as scratch, _reading(archive, max_members) as opened:
        for member in opened.infolist():
            if (name := _name_of(member)).endswith("/"):
                continue
            need_room(member.file_size)
            path = place_for(scratch, name)
            with opened.open(member) as content:
                if stat.S_ISLNK(member.external_attr >> 16):
                    make_link(scratch, name, os.fsdecode(content.read(_LONGEST_LINK)))
                    continue
                with open(path, "xb", opener=lambda file, flags: os.open(file, flags, 0o755)) as file:
                    shutil.copyfileobj(content, file)


def _name_of(member: zipfile.ZipInfo) -> str:
    """PowerShell separates folders with backslashes."""
    return member.filename.replace("\\", "/")


@contextmanager
def _reading(archive: Path, max_members: int) -> Iterator[zipfile.ZipFile]:
    # zipfile raises RuntimeError for a password, and NotImplementedError for an unknown compression.
    with reporting_damage(zipfile.BadZipFile, RuntimeError), zipfile.ZipFile(archive) as opened:
        if len(opened.infolist()) > max_members:
            raise ArchiveError(f"it has over {max_members:,} files")
        yield opened
