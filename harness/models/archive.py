"""Unpack a model's tar archive. An archive is refused if any member leads outside it."""

import errno
import lzma
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from harness.errors import StageError, bad_model
from harness.models.derived import Made, hash_shown, made, need_room
from harness.schema.model import LineageStep
from harness.system import files
from harness.system.progress import Progress

MAX_MEMBERS = 10_000
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_CLASHING_NAMES = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)
_AGAIN = "Download or pack it again."


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(512)
    return not start.startswith(b"GGUF") and (start.startswith(_COMPRESSED) or start[257:262] == b"ustar")


def unpacked(path: Path, progress: Progress) -> AbstractContextManager[Made]:
    before = files.signature(path)

    def make(folder: Path) -> None:
        with progress.step(f"Unpacking {path.name}"):
            _unpack(path, folder)
        if files.signature(path) != before:
            raise bad_model(f"{path} changed while it was unpacked", "Run again, and do not change it during the run.")

    return made(LineageStep(step="unpack", inputs={path.name: hash_shown(path, progress)}), make, progress)


def _unpack(path: Path, folder: Path) -> None:
    try:
        with tarfile.open(path) as archive:
            members = dict(_checked(archive, path))
            _check_end(archive)
            contents = {name: _content(name, members, path) for name, member in members.items() if not member.isdir()}
            need_room(folder, sum(member.size for member in contents.values()), f"unpacking {path.name}")
            # Nothing but plain files is written: a link becomes a copy, so no later member can pass through one.
            for name, member in contents.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with archive.extractfile(member) as source, (folder / name).open("wb") as target:  # type: ignore[union-attr]
                    shutil.copyfileobj(source, target, 1 << 20)
                (folder / name).chmod(0o644 | member.mode & 0o100)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        # gzip and bzip2 report damage as an OSError without a number.
        if isinstance(error, OSError) and error.errno not in (None, *_CLASHING_NAMES):
            raise
        why = str(error).partition("\n")[0].rstrip(":")
        raise bad_model(f"{path} is not a whole tar archive: {why:.200}", _AGAIN) from None


def _check_end(archive: tarfile.TarFile) -> None:
    """Raise if the archive is truncated. tarfile stops silently at a damaged header, and before the checksum."""
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it is cut short or damaged after a member")
    while archive.fileobj.read(1 << 20):
        pass


def _checked(archive: tarfile.TarFile, path: Path) -> Iterator[tuple[str, tarfile.TarInfo]]:
    for count, member in enumerate(archive, start=1):
        if count > MAX_MEMBERS:
            raise bad_model(f"{path} has more than {MAX_MEMBERS:,} members", "Pack the model's folder alone.")
        if member.name.startswith("/") or ".." in member.name.split("/"):
            raise _refused(path, member, "lies outside the archive")
        if member.isdev() or not member.name.isprintable():
            raise _refused(path, member, "is not an ordinary file")
        yield posixpath.normpath(member.name), member


def _content(name: str, members: dict[str, tarfile.TarInfo], path: Path) -> tarfile.TarInfo:
    """Return the member that holds the content of `name`, following links."""
    link = member = members[name]
    for _ in range(8):
        if member.isfile():
            return member
        base = posixpath.dirname(name) if member.issym() else ""
        name = posixpath.normpath(posixpath.join(base, member.linkname))
        if name not in members or members[name].isdir():
            break
        member = members[name]
    raise _refused(path, link, f"is a link to {link.linkname!r:.100}, which is no file inside the archive")


def _refused(path: Path, member: tarfile.TarInfo, why: str) -> StageError:
    hint = "Nothing was unpacked. Pack the files themselves, with relative names: tar -chf model.tar model"
    return bad_model(f"{path} is refused: {member.name!r:.100} {why}", hint)
