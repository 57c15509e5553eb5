"""The logits of a generated model, computed in NumPy. No code of llama.cpp has a part in them."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from harness.models import tensor_data
from harness.models.gguf_file import Model
from harness.system import cache, files

Matrix = NDArray[np.float32]


def reference_logits(model: Model, sequences: Sequence[Sequence[int]]) -> list[Matrix]:
    """Return a row for each token of each sequence. They are cached by the hashes of the model and of this code."""
    hashes = [files.sha256(Path(each)) for each in (model.path, __file__, tensor_data.__file__)]
    key = hashlib.sha256(repr((hashes, sequences, metadata.version("gguf"))).encode()).hexdigest()
    path = cache.entry("generated", f"{key[:16]}.npz")
    with suppress(OSError, EOFError, ValueError, BadZipFile), np.load(path) as stored:  # a zip file has checksums
        return [stored[name] for name in stored.files]
    logits = Reference(model).logits(sequences)
    with suppress(OSError), files.replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, *logits)
    return logits


class Reference:
    """A decoder of the architecture `llama` or `qwen3`, with or without experts, in 32-bit floats."""

    def __init__(self, model: Model) -> None:
        self.tensors, self.architecture = tensor_data.tensors_of(model), model.identity.architecture
        self._metadata = model.headers[0].metadata

    def logits(self, sequences: Sequence[Sequence[int]]) -> list[Matrix]:
        """The tokens of all sequences are the rows of one matrix. Only attention tells them apart."""
        ends = np.cumsum([len(each) for each in sequences])[:-1]
        state = self.weights("token_embd")[[token for each in sequences for token in each]]
        for block in (f"blk.{number}." for number in range(int(self._setting("block_count")))):
            if self.weights(f"{block}attn_output").any():
                pieces = np.split(self._normed(state, f"{block}attn_norm"), ends)
                state = state + np.vstack([self._attention(block, each) for each in pieces])
            state = state + self._feed_forward(block, self._normed(state, f"{block}ffn_norm"))
        return np.split(self._through("output", self._normed(state, "output_norm")), ends)

    def weights(self, name: str) -> Matrix:
        stored = self.tensors[f"{name}.weight"]
        return np.concatenate(list(stored.floats())).reshape(stored.tensor.shape[::-1])

    def product(self, inputs: Matrix, weights: Matrix, name: str) -> Matrix:
        """The tests round this and `attend` as each backend does."""
        return inputs @ weights.T

    def attend(self, queries: Matrix, keys: Matrix, values: Matrix) -> Matrix:
        """One head of one sequence."""
        return causal_softmax(queries @ keys.T / math.sqrt(keys.shape[1])) @ values

    def _setting(self, key: str) -> float:
        value = self._metadata[f"{self.architecture}.{key}"]
        assert isinstance(value, int | float)
        return value

    def _through(self, name: str, inputs: Matrix, expert: int | None = None) -> Matrix:
        weights = self.weights(name)
        return self.product(inputs, weights if expert is None else weights[expert], name)

    def _normed(self, rows: Matrix, name: str) -> Matrix:
        mean_square = np.square(rows).mean(axis=-1, keepdims=True) + self._setting("attention.layer_norm_rms_epsilon")
        normed: Matrix = rows / np.sqrt(mean_square) * self.weights(name)
        return normed

    def _attention(self, block: str, inputs: Matrix) -> Matrix:
        shape = (len(inputs), -1, int(self._setting("attention.key_length")))
        q, k, v = (self._through(f"{block}attn_{each}", inputs).reshape(shape).swapaxes(0, 1) for each in "qkv")
        if self.architecture == "qwen3":
            q, k = self._normed(q, f"{block}attn_q_norm"), self._normed(k, f"{block}attn_k_norm")
        q, k, group = self._rotated(q), self._rotated(k), len(q) // len(k)
        heads = [self.attend(q[head], k[head // group], v[head // group]) for head in range(len(q))]
        return self._through(f"{block}attn_output", np.hstack(heads))

    def _rotated(self, heads: Matrix) -> Matrix:
        """A GGUF of `llama` turns neighbouring dimensions together, and one of `qwen3` the two halves of a head."""
        _, count, size = heads.shape
        angles = np.outer(np.arange(count), self._setting("rope.freq_base") ** (-np.arange(0, size, 2) / size))
        one, other = (np.s_[::2], np.s_[1::2]) if self.architecture == "llama" else np.split(np.arange(size), 2)
        turned, rotated = (heads[..., one] + 1j * heads[..., other]) * np.exp(1j * angles), np.empty_like(heads)
        rotated[..., one], rotated[..., other] = turned.real, turned.imag
        return rotated

    def _feed_forward(self, block: str, inputs: Matrix) -> Matrix:
        if f"{block}ffn_gate_inp.weight" not in self.tensors:
            return self._gated(f"{block}ffn_{{}}", inputs)
        scores, result = self._through(f"{block}ffn_gate_inp", inputs), np.zeros_like(inputs)
        least = np.sort(scores)[:, -int(self._setting("expert_used_count")), None]
        for expert, shares in enumerate(_softmax(np.where(scores >= least, scores, -np.inf)).T):
            rows = shares > 0
            result[rows] += shares[rows, None] * self._gated(f"{block}ffn_{{}}_exps", inputs[rows], expert)
        return result

    def _gated(self, names: str, inputs: Matrix, expert: int | None = None) -> Matrix:
        gate, up = (self._through(names.format(each), inputs, expert) for each in ("gate", "up"))
        return self._through(names.format("down"), gate / (1 + np.exp(-gate)) * up, expert)


def causal_softmax(scores: Matrix) -> Matrix:
    return _softmax(np.where(np.tri(len(scores), dtype=bool), scores, -np.inf))


def _softmax(scores: Matrix) -> Matrix:
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    shares: Matrix = powers / powers.sum(axis=1, keepdims=True)
    return shares
