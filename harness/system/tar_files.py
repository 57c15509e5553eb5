"""Write and extract tar archives, which are untrusted data.

`tarfile` has no extraction filters before Python 3.11.4, and their rules differ between later releases. So this module
only reads members through `tarfile`, and creates every file itself.
"""

import errno
import lzma
import os
import posixpath
import shutil
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

from harness.system import files

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_MEMBERS = 2000

_ZSTD = (b"\x28\xb5\x2f\xfd", *(bytes([first]) + b"\x2a\x4d\x18" for first in range(0x50, 0x60)))  # frames to skip
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", *_ZSTD)
_DAMAGE = (
    *(tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError),
    *(ValueError, OverflowError, RecursionError),
)
# A decompressor's OSError has no number. The others come from member names that collide or are too long.
_DAMAGE_NUMBERS = (None, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL)


class ArchiveError(Exception):
    """The archive is damaged, too large or unsafe. A fault of the host stays an `OSError`."""


def pack(target: Path, members: Mapping[str, Path]) -> None:
    """Write files to a .tar.gz under the given names, without their owner. `target` appears only when complete.

    A symbolic link to another member is stored as a relative link. Any other link is stored as its content.
    """
    names = {path.resolve(): name for name, path in members.items() if not path.is_symlink()}
    target.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(target) as scratch, tarfile.open(scratch, "w:gz", compresslevel=6) as archive:
        for name, path in members.items():
            member, stat = tarfile.TarInfo(name), path.stat()
            member.mode, member.mtime = stat.st_mode & 0o755, int(stat.st_mtime)
            if path.is_symlink() and (linked := names.get(path.resolve())):
                member.type = tarfile.SYMTYPE
                member.linkname = posixpath.relpath(f"/{linked}", posixpath.dirname(f"/{name}"))
                archive.addfile(member)
            else:
                member.size = stat.st_size
                with path.open("rb") as content:
                    archive.addfile(member, content)


def is_tar(path: Path) -> bool:
    """Whether a file starts as a tar archive does, compressed or not. It may be damaged further on."""
    start = _start_of(path)
    return start.startswith(_COMPRESSED) or start[257:262] == b"ustar" or tarfile.is_tarfile(path)


def names(archive: Path, max_members: int = MAX_MEMBERS) -> Iterator[str]:
    """Yield the names of all but folders. Raises `ArchiveError` if the archive cannot be read that far."""
    with _reading(archive) as tar:
        yield from (posixpath.normpath(each.name) for each in _members(tar, max_members) if not each.isdir())


def extract(
    archive: Path,
    folder: Path,
    *,
    max_members: int = MAX_MEMBERS,
    need_room: Callable[[int], None] = lambda size: None,
    rename: Callable[[str], str | None] = lambda name: name,
    links: bool = True,
) -> None:
    """Extract an archive as the new `folder`, which appears only when complete. Raises `ArchiveError`.

    `need_room` is called with each file's size before the file is written, and may raise. `rename` returns a member's
    path within the folder, or `None` to skip the member. Without `links`, only regular files are taken.
    """
    with new_folder(folder) as scratch, _reading(archive) as tar:
        for member in _members(tar, max_members):
            if (links or member.isfile()) and (name := rename(member.name)) is not None:
                need_room(member.size)
                _create(tar, member, scratch, name)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `folder` if the block succeeds."""
    scratch = folder.with_name(f".{folder.name}")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def reporting_damage(*more: type[Exception]) -> Iterator[None]:
    damage = _DAMAGE + more
    try:
        yield
    except damage as error:
        raise ArchiveError(str(error)) from None
    except OSError as error:
        if error.errno not in _DAMAGE_NUMBERS:
            raise
        raise ArchiveError(str(error)) from None


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(tarfile.BLOCKSIZE)


@contextmanager
def _reading(archive: Path) -> Iterator[tarfile.TarFile]:
    with reporting_damage(), ExitStack() as held:
        stream = held.enter_context(zstd.ZstdFile(archive)) if _start_of(archive).startswith(_ZSTD) else None
        try:
            tar = held.enter_context(tarfile.open(archive, "r:" if stream else "r", stream))
        except tarfile.ReadError:  # its message lists each compression that was tried
            raise ArchiveError("it is not a tar archive, or its start is damaged") from None
        yield tar


def _members(tar: tarfile.TarFile, limit: int) -> Iterator[tarfile.TarInfo]:
    for count, member in enumerate(tar, 1):
        if count > limit:
            raise ArchiveError(f"it has over {limit:,} files")
        yield member
    # tarfile stops without a word at a damaged header, and before the compression's checksum.
    tar.fileobj.seek(tar.offset)
    if len(end := tar.fileobj.read(2 * tarfile.BLOCKSIZE)) < tarfile.BLOCKSIZE or any(end):
        raise ArchiveError("it is cut short or damaged after a member")
    while tar.fileobj.read(1 << 20):
        pass


def _create(tar: tarfile.TarFile, member: tarfile.TarInfo, root: Path, name: str) -> None:
    if member.islnk() and os.path.lexists(_inside(root, name)) and _inside(root, member.linkname) == root / name:
        return  # tar stores a file that it was given twice as a link to itself
    path = place_for(root, name)
    if member.isdir():
        path.mkdir(exist_ok=True)
    elif member.isfile() and (content := tar.extractfile(member)):
        mode = 0o755 if member.mode & 0o100 else 0o644
        with open(path, "xb", opener=lambda file, flags: os.open(file, flags, mode)) as file:
            shutil.copyfileobj(content, file, 1 << 20)
    elif member.issym():
        make_link(root, name, member.linkname)
    elif member.islnk() and (original := _inside(root, member.linkname)).is_file() and not original.is_symlink():
        path.hardlink_to(original)
    else:
        raise ArchiveError(f"{name!r} is not a file, a folder or a link to one")


def make_link(root: Path, name: str, target: str) -> None:
    # Once normalised, a target has `..` only at its start, where it passes through real folders.
    target = posixpath.normpath(target)
    if target.startswith("/") or PurePosixPath(target).parts.count("..") >= len(PurePosixPath(name).parts):
        raise ArchiveError(f"{name!r} is a link to a place outside the archive")
    place_for(root, name).symlink_to(target)


def place_for(root: Path, name: str) -> Path:
    """Return the path for a member. As with tar, it replaces an earlier file or link of the same name."""
    (path := _inside(root, name)).parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink() or path.is_file():
        path.unlink()
    return path


def _inside(root: Path, name: str) -> Path:
    """Return a path below `root`, none of whose folders is a symbolic link."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise ArchiveError(f"{name!r} is outside the archive")
    if any((root / part).is_symlink() for part in relative.parents):
        raise ArchiveError(f"{name!r} would be written through a link")
    return root / relative
