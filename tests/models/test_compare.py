"""A GGUF beside its original's conversion, and a GGUF alone."""

import gguf
import numpy as np
import pytest

from harness.features.originals.checks.outputs import default_limits, judge_outputs
from harness.features.originals.checks.weights import judge_weights
from harness.features.originals.compare import compare_weights
from harness.features.originals.scan import scan_weights
from harness.models.gguf_file import open_model
from harness.models.header import read_header
from harness.schema.model import ExaminedWeights, Outputs
from harness.schema.recipe import ModelSettings
from harness.system.progress import SILENT

NAMES = [f"blk.{number}.ffn_up.weight" for number in range(8)]
Type = gguf.GGMLQuantizationType


def weights(seed=0):
    random = np.random.default_rng(seed)
    return {name: random.normal(0, 0.02, (256, 1024)).astype(np.float32) for name in NAMES}


def written(path, tensors, kind, **settings):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {"rope.freq_base": 100000.0, **settings}.items():
        writer.add_float32(f"llama.{key}", value)
    for name, matrix in tensors.items():
        writer.add_tensor(name, gguf.quantize(matrix, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def judged(path, original=None):
    model = open_model(str(path), SILENT)
    found = scan_weights(model, lambda done, total: None)
    if original:
        compared = compare_weights(model, open_model(str(original), SILENT), lambda done, total: None)
        found = found.model_copy(update={"comparison": compared})
    return judge_weights(ExaminedWeights(files=(found,)), ModelSettings(), [model.identity]).check


def overwrite(path, name, data, at=0):
    tensor = next(each for each in read_header(path).tensors if each.name == name)
    with path.open("r+b") as file:
        file.seek(tensor.offset + at)
        file.write(data)
    return path


@pytest.fixture
def original(tmp_path):
    return written(tmp_path / "original.gguf", weights(), Type.F16)


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q5_1, Type.Q4_0], ids=str)
def test_a_healthy_file_passes_and_a_few_zeroes_are_found(tmp_path, original, kind):
    path = written(tmp_path / "m.gguf", weights(), kind)
    assert judged(path, original).status == "pass"
    check = judged(overwrite(path, NAMES[3], bytes(16384), at=50_000), original)
    assert (check.status, [name for name in NAMES if name in check.detail]) == ("fail", [NAMES[3]])


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (lambda found: found | {NAMES[0]: found[NAMES[1]], NAMES[1]: found[NAMES[0]]}, {}, "2 of 8 tensors"),
        (lambda found: {name: found[name] + other / 20 for name, other in weights(1).items()}, {}, "8 of 8 tensors"),
        (lambda found: {name: found[name] for name in NAMES[1:]}, {}, "it lacks blk.0"),
        (dict, {"rope.freq_base": 10000.0}, "rope.freq_base is 10000.0, not 100000.0"),
        (dict, {"rope.scale_linear": 4.0}, "rope.scale_linear is 4.0"),
    ],
    ids=["swapped layers", "a fine-tune", "a lost tensor", "another RoPE base", "an added setting"],
)
def test_another_model_fails(tmp_path, original, change, settings, words):
    check = judged(written(tmp_path / "m.gguf", change(weights()), Type.Q8_0, **settings), original)
    assert (check.status, words in check.detail) == ("fail", True)


@pytest.mark.parametrize(
    ("kind", "data"), [(Type.F16, b"\0\x7e"), (Type.Q8_0, b"\0\x7c"), (Type.F32, b"\0\0\x80\xff")], ids=str
)
def test_without_an_original_a_weight_must_be_a_number(tmp_path, kind, data):
    path = written(tmp_path / "m.gguf", weights(), kind)
    assert judged(path).status == "pass"
    assert f"NaN or infinity in {NAMES[5]}" in judged(overwrite(path, NAMES[5], data)).detail


def test_without_an_original_zeroes_are_in_doubt(original):
    check = judged(overwrite(original, NAMES[2], bytes(400_000)))
    assert (check.status, "MiB of zeroes" in check.detail) == ("inconclusive", True)


def test_the_limits_of_the_outputs_follow_the_quantization():
    found = Outputs(count=256, kl_divergence=0.1, top_token=0.9)
    statuses = [judge_outputs(found, default_limits(name)).check.status for name in ("F16", "Q8_0", "Q4_K_M", "IQ2_XS")]
    assert statuses == ["contradicted", "contradicted", "confirmed", "confirmed"]
    assert judge_outputs(Outputs(gap="it is too large"), default_limits("F16")).check.status == "unavailable"


def test_a_setting_that_only_one_file_has_is_named(tmp_path, original):
    assert "novel" in judged(written(tmp_path / "m.gguf", weights(), Type.F16, novel=1.0), original).detail


@pytest.mark.parametrize(("name", "width"), [("direction.1", 512), ("direction.40", 256), ("blk.0.lora_a", 256)])
def test_a_control_vector_that_llama_cpp_would_ignore_fails(harness, stand_ins, tmp_path, name, width):
    vector = written(tmp_path / "v.gguf", {name: np.ones(width, np.float32)}, Type.F32)
    result = harness.verify("cpu", "--bin-dir", stand_ins.bin_dir, settings=[f"model.control_vectors={vector}"], code=1)
    assert "is no control vector for" in result.failure["summary"]


def test_the_weights_of_a_draft_beside_the_canary_are_read(harness, stand_ins, tmp_path):
    draft = overwrite(written(tmp_path / "d.gguf", weights(), Type.F16), NAMES[0], b"\0\x7e")
    result = harness.verify("cpu", "--bin-dir", stand_ins.bin_dir, settings=[f"model.draft={draft}"], code=1)
    assert "d.gguf has NaN" in result.failure["summary"]
