"""The canary's circuit on simulated devices: healthy ones that round coarsely, and ones with a wrong operation."""

from functools import partial, reduce

import gguf
import numpy as np
import pytest

from harness.models.canary import TOKENS
from tests.support.forward import Device, causal, norm, product, quantized, rope, silu, softmax

Q8_0, Q4_0 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0
SMALLEST_NORMAL = np.finfo(np.float16).smallest_normal
REPLY = [*(TOKENS.index(f"<0x{byte:02X}>") for byte in b"READY"), TOKENS.index("</s>")]


@pytest.fixture(scope="module")
def stored(canary):
    return gguf.GGUFReader(canary).tensors


@pytest.fixture(scope="module")
def tensors(stored):
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in stored}


def margin(device, tensors, prompt=b"Return the word READY.\n"):
    """Return the smallest lead, in logits, of a right token over the best wrong one."""
    markers = [*(f"<|table{state}|>" for state in range(6)), "<|reply|>"]
    tokens = [*map(TOKENS.index, ["<s>", *(f"<0x{byte:02X}>" for byte in prompt), *markers]), *REPLY[:-1]]
    logits, rows = device.logits(tensors, tokens)[-len(REPLY) :], np.arange(len(REPLY))
    right = logits[rows, REPLY]
    logits[rows, REPLY] = -np.inf
    return (right - logits.max(axis=1)).min()


def flushed(x):
    return np.where(np.abs(x) < SMALLEST_NORMAL, 0, x).astype(np.float16).astype(np.float32)


def in_fp16(x, weights):
    """Round the running sum to fp16 after every four terms, and flush subnormals."""
    x, weights, total = flushed(x), flushed(weights), 0
    for start in range(0, x.shape[-1], 4):
        total = flushed(total + product(x[..., start : start + 4], weights[..., start : start + 4]))
    return total


def with_8_bits(x, weights):
    return product(quantized(x, Q8_0), weights)


def rotated_q4_0(x):
    """llama.cpp rotates each head before it stores it in a quantized cache."""
    rotation = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6) / 8
    return quantized(x @ rotation, Q4_0) @ rotation


def without_rows(rows):
    return lambda x: np.where(np.isin(np.arange(x.shape[1]), np.arange(x.shape[1])[rows])[:, None], 0, x)


HEALTHY = {
    "exact": Device(),
    "fp16 sums, subnormals flushed": Device(product=in_fp16, attention_product=in_fp16),
    "8-bit activations": Device(product=with_8_bits),
    "a q4_0 KV cache": Device(store_keys=partial(quantized, kind=Q4_0), store_values=partial(quantized, kind=Q4_0)),
}
BROKEN = {
    "RoPE does nothing": Device(rope=lambda x: x),
    "RoPE's sine is tanh": Device(rope=partial(rope, sin=np.tanh)),
    "RoPE's cosine is 1": Device(rope=partial(rope, cos=np.ones_like)),
    "RoPE turns backwards": Device(rope=partial(rope, stretch=-1)),
    "RoPE turns a fifth too far": Device(rope=partial(rope, stretch=1.2)),
    "RoPE has a smaller base": Device(rope=partial(rope, base=1e4)),
    "RoPE has a larger base": Device(rope=partial(rope, base=5e8)),
    "softmax uses exp2": Device(softmax=partial(softmax, exp=np.exp2)),
    "softmax is too sharp": Device(softmax=lambda x: softmax(1.4 * x)),
    "softmax picks the maximum": Device(softmax=lambda x: softmax(100 * x)),
    "softmax is not normalized": Device(softmax=lambda x: np.exp(x - x.max(axis=-1, keepdims=True))),
    "SiLU uses exp2": Device(activation=partial(silu, exp=np.exp2)),
    "SiLU is ReLU": Device(activation=lambda x: np.maximum(x, 0)),
    "SiLU is GELU": Device(activation=lambda x: silu(1.702 * x) / 1.702),
    "the norm does nothing": Device(norm=lambda x: x),
    "the norm has no root": Device(norm=lambda x: x / np.mean(x * x, axis=-1, keepdims=True)),
    "the norm is a fifth too large": Device(norm=lambda x: 1.2 * norm(x)),
    "the norm is a fifth too small": Device(norm=lambda x: 0.8 * norm(x)),
    "the norm's weights are ignored": Device(multiply=lambda x, weights: x * np.abs(weights)),
    "additions subtract": Device(add=np.subtract),
    "products are a tenth too large": Device(product=lambda x, weights: 1.1 * product(x, weights)),
    "products are a tenth too small": Device(product=lambda x, weights: 0.9 * product(x, weights)),
    "products lose their last block": Device(product=lambda x, weights: product(x[:, :-32], weights[:, :-32])),
    "the mask is ignored": Device(mask=partial(causal, ahead=99)),
    "the mask shows one token too many": Device(mask=partial(causal, ahead=1)),
    "the mask hides the token itself": Device(mask=partial(causal, ahead=-1)),
    "keys are stored one row late": Device(store_keys=partial(np.roll, shift=1, axis=1)),
    "values are stored one row late": Device(store_values=partial(np.roll, shift=1, axis=1)),
    "decoding stores no keys": Device(store_keys=without_rows(slice(-5, None))),
    "decoding stores no values": Device(store_values=without_rows(slice(-5, None))),
    "the prompt stores no values": Device(store_values=without_rows(slice(-5))),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_device_has_a_wide_margin(tensors, name):
    assert margin(HEALTHY[name], tensors) > 20


@pytest.mark.parametrize("prompt", [b"", b"READY" * 60, bytes(range(256))], ids=["empty", "the reply", "every byte"])
def test_the_prompt_does_not_matter(tensors, prompt):
    assert margin(Device(), tensors, prompt) > 20


def test_a_rotated_4_bit_cache_has_a_wide_margin_at_every_position(tensors):
    device = Device(store_keys=rotated_q4_0, store_values=rotated_q4_0)
    assert min(margin(device, tensors, b"x" * length) for length in range(0, 48, 4)) > 20


@pytest.mark.parametrize("name", BROKEN)
def test_a_wrong_operation_changes_the_reply(tensors, name):
    assert margin(BROKEN[name], tensors) < 0


def test_no_scale_is_subnormal(stored):
    blocks = np.concatenate([each.data.reshape(-1, 34) for each in stored if each.tensor_type == Q8_0])
    scales = np.abs(blocks[:, :2].copy().view(np.float16))
    assert scales[scales > 0].min() >= SMALLEST_NORMAL
