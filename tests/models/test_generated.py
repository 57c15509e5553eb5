"""The models that the arithmetic witness generates."""

import gguf
import numpy as np
import pytest

from harness.features.arithmetic.checks.plan import WEIGHT_TYPES, Design
from harness.features.arithmetic.generated import generated_model, random_matrix, write_generated
from harness.ggml_types import TYPE_NUMBERS
from harness.models.tensor_data import decode


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_random_blocks_hold_weights_of_the_wanted_size(kind):
    stored = random_matrix(kind, 64, 512, 2, np.random.default_rng(0))
    weights = decode(stored, TYPE_NUMBERS[kind])
    assert weights.size == 64 * 512
    assert 1.4 < weights.std() < 2.8
    assert abs(weights.mean()) < 0.3 or kind == "Q2_0"  # whose levels are -1, 0, 1 and 2


def test_each_weight_type_writes_to_dimensions_of_its_own(tmp_path):
    write_generated(tmp_path / "m.gguf", Design(("F16", "Q4_K", "MXFP4")))
    down = [each for each in gguf.GGUFReader(tmp_path / "m.gguf").tensors if "ffn_down" in each.name]
    assert [each.tensor_type.name for each in down] == ["F16", "Q4_K", "MXFP4"]
    writes = np.array([gguf.dequantize(each.data, each.tensor_type).any(axis=1) for each in down])
    assert writes.any(axis=1).all()
    assert writes.sum(axis=0).max() == 1


def test_a_damaged_model_is_written_again():
    whole = (path := generated_model(Design())).read_bytes()
    path.write_bytes(whole[:-5000] + bytes(5000))
    assert generated_model(Design()).read_bytes() == whole
