import hashlib
import os

import pytest

from harness.models import hashing
from harness.system import files
from harness.system.progress import SILENT


def hash_of(path, remember=True):
    (found,) = hashing.Hashing([path], remember).wait(SILENT)
    assert found.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    return found


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"weights")
    return tmp_path / "m.gguf"


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(hashing, "_SETTLED_NS", -1)


def test_a_file_that_was_just_written_is_not_remembered(model):
    assert [hash_of(model).remembered for _ in range(2)] == [False, False]


def test_a_hash_is_remembered_unless_a_fresh_one_is_asked_for(model, settled):
    assert [hash_of(model, remember).remembered for remember in (True, True, False)] == [False, True, False]


@pytest.mark.parametrize("in_place", [True, False])
def test_other_bytes_of_the_same_size_and_time_are_hashed_afresh(model, settled, in_place):
    hash_of(model)
    before, signature = model.stat(), files.signature(model)
    while files.signature(model) == signature:  # until the clock has ticked
        target = model if in_place else model.with_name("other")
        target.write_bytes(b"WEIGHTS")
        os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))
        target.replace(model)
    assert not hash_of(model).remembered


@pytest.mark.parametrize("size", [0, 1, 2**20, 2**20 + 1, 70 * 2**20 + 5])
def test_any_size_hashes_right(model, size):
    model.write_bytes((os.urandom(1009) * (size // 1009 + 1))[:size])
    assert files.sha256(model) == hashlib.sha256(model.read_bytes()).hexdigest()


@pytest.mark.parametrize("size", [0, (1 << 20) - 1, 1 << 20, (1 << 20) + 1, 3 << 20])
def test_sizes_around_a_chunk(model, size):
    model.write_bytes(os.urandom(size))
    assert files.sha256(model) == hashlib.sha256(model.read_bytes()).hexdigest()
