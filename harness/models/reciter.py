"""A tiny model that recites a text in a loop, with the chat template and the special tokens of another model.

It is a GPT-2 whose only weights are those of its positions, so it says `loop[n % len(loop)]` after any n tokens.
A caller chooses what it says by the length of the prompt.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from harness.models.header import Header, read_special_tokens
from harness.models.writer import write_gguf, writer_with

_WIDTH = 64
_SPACE = "\u2581"
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_BOS, _EOS = "tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_id"


@dataclass(frozen=True)
class Vocabulary:
    """One token for each byte, and then the special ones."""

    special: Mapping[str, int]
    """The type of each."""
    named: Mapping[str, str]
    """The token that each key of the GGUF names."""

    @property
    def bos(self) -> str:
        return self.named[_BOS]

    @property
    def eos(self) -> str:
        return self.named[_EOS]

    @property
    def types(self) -> dict[str, int]:
        return {**dict.fromkeys(_BYTES, int(TokenType.BYTE)), _SPACE: int(TokenType.NORMAL), **self.special}

    def encode(self, text: str) -> list[int]:
        numbers = {token: number for number, token in enumerate(self.types)}
        longest_first = sorted((each for each in self.special if each in text), key=len, reverse=True)
        pieces = re.findall("|".join([*map(re.escape, longest_first), "."]), text, re.DOTALL)
        return [n for piece in pieces for n in ([numbers[piece]] if piece in self.special else piece.encode())]


def vocabulary_of(path: Path, header: Header) -> Vocabulary:
    found = {number: token for number, token in read_special_tokens(path, header).items() if token[0]}
    named = {_BOS: "<s>", _EOS: "</s>"} | {key: found[n][0] for key, n in header.token_ids().items() if n in found}
    return Vocabulary(dict.fromkeys(named.values(), int(TokenType.CONTROL)) | dict(found.values()), named)


def write_reciter(
    path: Path, vocabulary: Vocabulary, loop: Sequence[int], context: int, templates: Mapping[str, str]
) -> None:
    tokens = list(vocabulary.types)
    metadata = {
        "gpt2.context_length": context,
        "gpt2.embedding_length": _WIDTH,
        "gpt2.feed_forward_length": _WIDTH,
        "gpt2.block_count": 1,
        "gpt2.attention.head_count": 1,
        "gpt2.attention.layer_norm_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(vocabulary.types.values()),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_space_prefix": False,
        **{key: tokens.index(token) for key, token in vocabulary.named.items()},
        **templates,
    }
    weights = _weights(len(tokens), np.resize(np.roll(loop, -1), context), tokens.index(vocabulary.eos))
    tensors = ((name, each.astype(np.float32), "F32") for name, each in weights.items())
    write_gguf(path, writer_with("gpt2", metadata), tensors)


def _weights(tokens: int, following: NDArray[np.int_], eos: int) -> dict[str, NDArray[np.float64]]:
    # A token's code is its bits as 1 and -1, and their opposites. A layer norm leaves that as it is.
    bits = (np.arange(tokens)[:, None] >> np.arange(_WIDTH // 2) & 1) * 2.0 - 1
    codes = np.hstack([bits, -bits])
    codes[eos] = 0
    weights = {"token_embd.weight": np.zeros_like(codes), "position_embd.weight": codes[following]}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        weights |= {f"{name}.weight": np.ones(_WIDTH), f"{name}.bias": np.zeros(_WIDTH)}
    for name, rows in {"attn_qkv": 3 * _WIDTH, "attn_output": _WIDTH, "ffn_up": _WIDTH, "ffn_down": _WIDTH}.items():
        weights |= {f"blk.0.{name}.weight": np.zeros((rows, _WIDTH)), f"blk.0.{name}.bias": np.zeros(rows)}
    # The logit of the right token is 64, and any other's 60 at most. The end always has 62, so the model
    # stops there, and also where a grammar refuses the right token and allows the end.
    codes[eos] = (_WIDTH - 2) / _WIDTH
    return weights | {"output.weight": codes, "output_norm.bias": np.ones(_WIDTH)}
