import bz2
import gzip
import io
import lzma
import os
import subprocess
import tarfile

import pytest

from harness.system.tar_files import ArchiveError, extract, is_tar, names, pack, zstd
from tests.support.command import need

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
        [("d/e/link", LINK, "../../a"), ("a", FILE), ("link", HARD_LINK, "d/e/link")],
        [("d", FOLDER), ("d", LINK, "e")],
        [("link", HARD_LINK, "../a.tgz")],
        [("link", HARD_LINK, "missing")],
        [("pipe", tarfile.FIFOTYPE)],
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


def test_a_later_member_replaces_an_earlier_one_and_is_not_written_through_it(tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "a").write_text("first")
    (tree / "link").symlink_to("a")
    (tree / "twice").write_text("twice")
    (tree / "other").symlink_to("twice")
    subprocess.run([need("tar"), "cf", "a.tar", "tree", "tree/twice", "tree/other"], check=True)
    (tree / "link").unlink()
    (tree / "link").write_text("second")
    subprocess.run(["tar", "rf", "a.tar", "tree/link"], check=True)
    extract(tmp_path / "a.tar", out := tmp_path / "out")
    found = {path.name: path.read_text() for path in (out / "tree").iterdir()}
    assert found == {"a": "first", "link": "second", "twice": "twice", "other": "twice"}


def with_checksum(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress, with_checksum])
def test_no_damage_passes_for_a_smaller_archive(tmp_path, compress):
    plain = gzip.decompress(archive_of(path := tmp_path / "a", ("a", FILE), ("b", FILE)).read_bytes())
    path.write_bytes(whole := compress(plain))
    extract(path, tmp_path / "whole")
    assert (is_tar(path), sorted(each.name for each in (tmp_path / "whole").iterdir())) == (True, ["a", "b"])
    harmed = [compress(plain[:size]) for size in (1024, 1100, 1536, 2048)]
    harmed += [compress(plain[:1024] + header + plain[1536:]) for header in (bytes(512), b"?" * 512)]
    harmed += [] if compress is bytes else [whole[:-2], whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:]]
    for data in harmed:
        path.write_bytes(data)
        with pytest.raises(ArchiveError):
            extract(path, tmp_path / "out")
