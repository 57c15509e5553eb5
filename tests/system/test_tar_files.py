import io
import os
import tarfile

import pytest

from harness.system.tar_files import ArchiveError, extract, names, pack

FILE, LINK, HARD_LINK, FOLDER = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE


def archive_of(path, *members):
    """Each member is a name, a type and, for a link, its target."""
    with tarfile.open(path, "w:gz") as tar:
        for name, kind, *target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode, member.size = kind, "".join(target), 0o6777, int(kind == FILE)
            tar.addfile(member, io.BytesIO(b"x"))
    return path


def test_files_modes_and_links_survive_and_the_owner_does_not(tmp_path):
    (tmp_path / "lib.so.1").write_text("code")
    (tmp_path / "lib.so.1").chmod(0o755)
    (tmp_path / "lib.so").symlink_to(tmp_path / "lib.so.1")
    (tmp_path / "elsewhere").write_text("text")
    (tmp_path / "note").symlink_to("elsewhere")
    archive, out = tmp_path / "new/pack.tar.gz", tmp_path / "out"
    pack(archive, {f"bin/{name}": tmp_path / name for name in ("lib.so", "lib.so.1", "note")})
    sizes = []
    extract(archive, out, need_room=sizes.append)
    assert str((out / "bin/lib.so").readlink()) == "lib.so.1"
    assert [(out / "bin" / name).read_text() for name in ("lib.so", "note")] == ["code", "text"]
    assert [os.access(out / "bin" / name, os.X_OK) for name in ("lib.so", "note")] == [True, False]
    assert sum(sizes) == 8
    assert "bin/note" in names(archive, 100)
    with tarfile.open(archive) as tar:
        assert {(each.uid, each.gid, each.uname, each.gname) for each in tar} == {(0, 0, "", "")}


def test_an_archive_made_by_tar_itself(tmp_path):
    members = [(".", FOLDER), ("./a", FILE), ("./d", FOLDER), ("./d/b", HARD_LINK, "./a"), ("./d/c", LINK, "../a")]
    extract(archive := archive_of(tmp_path / "a.tgz", *members), out := tmp_path / "out")
    assert "a" in names(archive, 100)
    assert (out / "d/b").read_text() == (out / "d/c").read_text() == "x"
    assert not (out / "a").stat().st_mode & 0o7022


@pytest.mark.parametrize(
    "members",
    [
        [("../escaped", FILE)],
        [("{tmp}/escaped", FILE)],
        [("link", LINK, "..")],
        [("link", LINK, "{tmp}")],
        [("d/link", LINK, "x/../../..")],
        [("d/up", LINK, ".."), ("d/up/link", LINK, "..")],
        [("link", LINK, "a"), ("link", FILE)],
        [("link", HARD_LINK, "../a.tgz")],
        [("link", HARD_LINK, "missing")],
        [("pipe", tarfile.FIFOTYPE)],
        [("a", FILE), ("a", FILE)],
        [("a", FILE), ("a/b", FILE)],
        [("n" * 300, FILE)],
        [(str(number), FILE) for number in range(4)],
    ],
)
def test_an_unsafe_archive_is_refused_and_leaves_nothing(tmp_path, members):
    members = [(name.format(tmp=tmp_path), kind, *(t.format(tmp=tmp_path) for t in to)) for name, kind, *to in members]
    with pytest.raises(ArchiveError):
        extract(archive_of(tmp_path / "a.tgz", *members), tmp_path / "out", max_members=3)
    assert [path.name for path in tmp_path.iterdir()] == ["a.tgz"]


@pytest.mark.parametrize("length", [0, 20, 5000])
def test_a_truncated_archive(tmp_path, length):
    (tmp_path / "noise").write_bytes(os.urandom(50_000))
    pack(archive := tmp_path / "a.tgz", {"noise": tmp_path / "noise"})
    os.truncate(archive, length)
    with pytest.raises(ArchiveError):
        extract(archive, tmp_path / "out")
    with pytest.raises(ArchiveError):
        list(names(archive, 100))
