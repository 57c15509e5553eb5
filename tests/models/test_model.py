import hashlib
import struct
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import HarnessError, inspect_model
from harness.ggml_types import FILE_TYPES, TENSOR_TYPES
from harness.models.canary import TEMPLATE, TOKENS, canary_tensors
from harness.models.gguf_file import CANARY_SHA256
from harness.models.header import Array, read_header
from tests.support import models


def write(path, metadata, tensors=()):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for index, array in enumerate(tensors):
        writer.add_tensor(f"t{index}", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_reads_like_the_oracle(path):
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in theirs.fields.items() if not name.startswith("GGUF.")}
    assert {key: v.length if isinstance(v, Array) else v for key, v in ours.metadata.items()} == {
        key: len(value) if isinstance(value, list) else value for key, value in fields.items()
    }
    assert [(t.name, t.type, t.offset, t.bytes) for t in ours.tensors] == [
        (t.name, t.tensor_type, t.data_offset, t.n_bytes) for t in theirs.tensors
    ]


def test_the_canary_is_the_same_bytes_every_time(canary):
    assert hashlib.sha256(canary.read_bytes()).hexdigest() == CANARY_SHA256
    assert_reads_like_the_oracle(canary)


def test_a_damaged_canary_in_the_cache_is_written_again():
    Path(inspect_model("canary").path).write_bytes(b"GGUF")
    assert inspect_model("canary").sha256 == CANARY_SHA256


SCALARS = [st.text(), st.integers(-(2**31), 2**31 - 1), st.booleans(), st.floats(width=32, allow_nan=False)]
VALUES = st.one_of(*SCALARS, *(st.lists(kind, min_size=1, max_size=5) for kind in SCALARS))
ARRAYS = st.builds(np.zeros, st.lists(st.integers(1, 5), min_size=1, max_size=4), st.sampled_from(["f2", "f4", "i1"]))


@given(st.dictionaries(st.text(min_size=1).map("x.{}".format), VALUES, max_size=6), st.lists(ARRAYS, max_size=3))
def test_any_header_reads_like_the_oracle(tmp_path_factory, metadata, tensors):
    assert_reads_like_the_oracle(write(tmp_path_factory.getbasetemp() / "any.gguf", metadata, tensors))


@given(st.integers(0, 9000), st.binary(min_size=1, max_size=8), st.booleans())
def test_any_damage_is_read_or_refused(tmp_path_factory, canary, at, junk, cut):
    data, path = canary.read_bytes(), tmp_path_factory.getbasetemp() / "damaged.gguf"
    path.write_bytes(data[:at] if cut else data[:at] + junk + data[at + len(junk) :])
    with suppress(HarnessError):
        identity = inspect_model(path)
        assert not cut
        assert identity.model_dump_json()


def test_our_type_tables_agree_with_gguf():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        assert kind.name == "Q8_1" or TENSOR_TYPES[kind][:3] == (kind.name, *sizes)  # Q8_1 is never stored
    for kind in gguf.LlamaFileType:
        assert kind.name == "GUESSED" or FILE_TYPES[kind] == kind.name.partition("_")[2]


def test_identity(harness, tmp_path):
    path = models.variant(tmp_path / "m.gguf", {"general.source.url": "https://example.invalid/m"})
    identity = harness("model", path, "--json", code=0).json
    assert identity["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert (identity["filename"], identity["bytes"]) == ("m.gguf", path.stat().st_size)
    assert (identity["architecture"], identity["quantization"]) == ("llama", "Q8_0")
    assert identity["declared"]["general.source.url"] == "https://example.invalid/m"
    assert identity["tokenizer"]["vocab_size"] == len(TOKENS)
    assert identity["chat_template_sha256"] == hashlib.sha256(TEMPLATE.encode()).hexdigest()


def test_the_tokenizer_hash_of_the_canary_never_changes(canary):
    assert inspect_model(canary).tokenizer.sha256 == "d771edbb969409a88f5ca1a94b74d49761cd1264d43e3ce6b58bba5f0fc694cb"


def test_the_tokenizer_hash_follows_the_tokenizer_alone(tmp_path):
    base = {"tokenizer.ggml.merges": ["a b", "c d"]}

    def tokenizer(metadata, tensors=None):
        return inspect_model(models.variant(tmp_path / "m.gguf", base | metadata, tensors or {})).tokenizer.sha256

    same = [{}, {"general.file_type": 15}, {"general.name": "other"}, {"tokenizer.chat_template": "x"}]
    assert len({*map(tokenizer, same), tokenizer({}, canary_tensors())}) == 1
    different = [
        {},
        {"tokenizer.ggml.tokens": [*TOKENS[:-1], "x"]},
        {"tokenizer.ggml.merges": ["a b", "c e"]},
        {"tokenizer.ggml.merges": ["a bc", " d"]},
        {"tokenizer.ggml.eos_token_id": 3},
        {"tokenizer.ggml.pre": "gpt-2"},
    ]
    assert len(set(map(tokenizer, different))) == len(different)


def test_a_split_model(canary, tmp_path):
    shards = models.split(canary, tmp_path)
    identity = inspect_model(shards[0])
    assert [shard.sha256 for shard in identity.shards] == [hashlib.sha256(p.read_bytes()).hexdigest() for p in shards]
    assert identity.tokenizer == inspect_model(canary).tokenizer
    shards[2].write_bytes(shards[2].read_bytes()[:-1] + b"\1")
    assert inspect_model(shards[0]).sha256 != identity.sha256
    with pytest.raises(HarnessError, match="not the first shard"):
        inspect_model(shards[1])


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("missing", "does not exist"),
        ("truncated", "is truncated"),
        ("pointer", "Git LFS pointer"),
        ("safetensors", "safetensors"),
        ("shard", "split-00002-of-00003.gguf"),
        ("sha256", "the recipe wants"),
        ("tokenizer_sha256", "the recipe wants"),
        ("chat_template_sha256", "the recipe wants"),
    ],
)
def test_a_bad_model_fails_before_any_build(harness, canary, tmp_path, fault, said):
    path, settings = tmp_path / "m.gguf", []
    contents = {
        "truncated": canary.read_bytes()[:-100],
        "pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
        "safetensors": struct.pack("<Q", 8) + b'{"a":{}}',
    }
    if fault in contents:
        path.write_bytes(contents[fault])
    elif fault == "shard":
        path, second, _ = models.split(canary, tmp_path)
        second.unlink()
    elif fault != "missing":
        path, settings = canary, [f"model.{fault}={'0' * 64}"]
    result = harness.verify("--model", path, "--source", "/nowhere", settings=settings, code=1)
    assert result.failure["class"] == "model-file"
    assert said in result.failure["summary"]
    assert (result.json["files"], result.json["build"]) == ({}, None)
