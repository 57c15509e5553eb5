"""The subject that --bin-dir names."""

import os
import tarfile
from pathlib import Path

from harness.errors import UsageError
from harness.records.store import RECORD
from harness.schema.build import CLI
from harness.subjects.archive import Pack
from harness.subjects.base import Subject
from harness.subjects.folder import Folder
from harness.subjects.source import SourceBuild

_HINT = f"Give --bin-dir the folder that holds {CLI}, or a pack from `build --export`."


def subject_for(bin_dir: Path | None) -> Subject:
    """Raises `UsageError`, so that a mistake on the command line leaves no record."""
    if bin_dir is None:
        return SourceBuild()
    if bin_dir.is_file() and tarfile.is_tarfile(bin_dir):
        return Pack.of_archive(bin_dir.absolute())
    folder = next((each.absolute() for each in (bin_dir, bin_dir / "bin") if (each / CLI).is_file()), None)
    if folder is None:
        raise UsageError(f"{bin_dir} has no {CLI}", _HINT)
    if not os.access(folder / CLI, os.X_OK):
        raise UsageError(f"{folder / CLI} is not executable", "Fix that with chmod +x.")
    return Pack(folder.parent) if folder.name == "bin" and (folder.parent / RECORD).is_file() else Folder(folder)
