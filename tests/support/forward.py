"""A llama graph in numpy, in which a test can replace any operation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np

from harness.models.canary_circuit import BLOCKS, HEAD_WIDTH, HEADS, ROPE_BASE


def product(x, weights):
    return x @ np.swapaxes(weights, -1, -2)


def norm(x):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-8)


def rope(x, sin=np.sin, cos=np.cos, base=ROPE_BASE, stretch=1):
    angles = stretch * np.arange(x.shape[-2])[:, None] * base ** (-np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    even, odd = x[..., ::2], x[..., 1::2]
    pairs = even * cos(angles) - odd * sin(angles), even * sin(angles) + odd * cos(angles)
    return np.stack(pairs, axis=-1).reshape(x.shape)


def softmax(x, exp=np.exp):
    powers = exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def silu(x, exp=np.exp):
    return x / (1 + exp(np.clip(-x, -60, 60)))


def causal(count, ahead=0):
    return np.tri(count, k=ahead, dtype=bool)


def quantized(x, kind):
    return gguf.dequantize(gguf.quantize(x.astype(np.float32), kind), kind)


@dataclass(frozen=True)
class Device:
    product: Callable = product
    attention_product: Callable = product
    norm: Callable = norm
    multiply: Callable = np.multiply
    add: Callable = np.add
    rope: Callable = rope
    softmax: Callable = softmax
    activation: Callable = silu
    mask: Callable = causal
    store_keys: Callable = np.asarray
    store_values: Callable = np.asarray

    def logits(self, tensors, tokens):
        x = tensors["token_embd.weight"][tokens]
        for block in range(BLOCKS):
            prefix = f"blk.{block}."
            own = {name.split(".")[2]: matrix for name, matrix in tensors.items() if name.startswith(prefix)}
            x = self.add(x, self._attend(self.multiply(self.norm(x), own["attn_norm"]), own))
            normed = self.multiply(self.norm(x), own["ffn_norm"])
            hidden = self.activation(self.product(normed, own["ffn_gate"])) * self.product(normed, own["ffn_up"])
            x = self.add(x, self.product(hidden, own["ffn_down"]))
        return self.product(self.multiply(self.norm(x), tensors["output_norm.weight"]), tensors["output.weight"])

    def _attend(self, x, own):
        q, k, v = (self.product(x, own[f"attn_{name}"]).reshape(-1, HEADS, HEAD_WIDTH).swapaxes(0, 1) for name in "qkv")
        scores = self.attention_product(self.rope(q), self.store_keys(self.rope(k))) / math.sqrt(HEAD_WIDTH)
        shares = self.softmax(np.where(self.mask(len(x)), scores, -1e9))
        found = self.attention_product(shares, self.store_values(v).swapaxes(1, 2))
        return self.product(found.swapaxes(0, 1).reshape(x.shape), own["attn_output"])
