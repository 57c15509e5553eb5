"""The canary as a GGUF: its vocabulary, chat template and metadata, around the weights of `canary_circuit`."""

from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np

from harness.models import canary_circuit
from harness.models.canary_circuit import BLOCKS, HEADS, HIDDEN, ROPE_BASE, STATES, WIDTH, Matrix
from harness.models.writer import Tensor, write_gguf, writer_with
from harness.schema.recipe import CANARY_NAME

_TABLE = [f"<|table{state}|>" for state in range(STATES)]
_CONTROL = ["<s>", "</s>"]
_MARKERS = ["<|reply|>", *_TABLE]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TOKENS = ["<unk>", *_CONTROL, *_MARKERS, *_BYTES, "\u2581"]
TEMPLATE = (
    "{% for message in messages %}{{ message['content'] }}\n{% endfor %}"
    f"{{% if add_generation_prompt %}}{''.join(_TABLE)}<|reply|>{{% endif %}}"
)


def write_canary(path: Path) -> None:
    write_model(path, canary_tensors(), {})


def write_damaged_canary(path: Path) -> None:
    """Write a canary that loads, and answers wrongly: one of its matrices is all zeros."""
    tensors = canary_tensors()
    write_model(path, tensors | {"blk.2.ffn_down.weight": 0 * tensors["blk.2.ffn_down.weight"]}, {})


def canary_tensors() -> dict[str, Matrix]:
    def letters(text: bytes) -> list[int]:
        return [TOKENS.index(_BYTES[byte]) for byte in text]

    table = [TOKENS.index(token) for token in _TABLE]
    chain = [TOKENS.index("<|reply|>"), *letters(b"READY"), TOKENS.index("</s>")]
    return canary_circuit.weights(canary_circuit.Vocabulary(len(TOKENS), table, chain, alarms=letters(b"?+<>()")))


def write_model(
    path: Path, tensors: Mapping[str, Matrix], metadata: Mapping[str, object], architecture: str = "llama"
) -> None:
    """Write `tensors` in Q8_0 with the canary's shape and vocabulary. `metadata` adds or replaces keys."""
    writer = writer_with(architecture, {**_metadata(architecture), **metadata})
    write_gguf(path, writer, (_stored(name, matrix) for name, matrix in tensors.items()))


def _stored(name: str, matrix: Matrix) -> Tensor:
    kind = "Q8_0" if matrix.ndim > 1 and matrix.shape[-1] % 32 == 0 else "F32"
    # Adding zero turns -0.0, which BLAS libraries disagree about, into 0.0.
    return name, gguf.quantize((matrix + 0.0).astype(np.float32), gguf.GGMLQuantizationType[kind]), kind


def _metadata(architecture: str) -> dict[str, object]:
    kinds = gguf.TokenType
    # Unlike control tokens, user-defined ones are found in plain text.
    special = [*[kinds.CONTROL] * len(_CONTROL), *[kinds.USER_DEFINED] * len(_MARKERS)]
    types = [kinds.UNKNOWN, *special, *[kinds.BYTE] * len(_BYTES), kinds.NORMAL]
    return {
        "general.name": CANARY_NAME,
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q8_0),
        "general.quantization_version": 2,
        f"{architecture}.context_length": 8192,
        f"{architecture}.embedding_length": WIDTH,
        f"{architecture}.block_count": BLOCKS,
        f"{architecture}.feed_forward_length": HIDDEN,
        f"{architecture}.attention.head_count": HEADS,
        f"{architecture}.attention.head_count_kv": HEADS,
        f"{architecture}.attention.layer_norm_rms_epsilon": 1e-8,
        f"{architecture}.rope.freq_base": ROPE_BASE,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.scores": [0.0] * len(TOKENS),
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.ggml.unknown_token_id": TOKENS.index("<unk>"),
        "tokenizer.ggml.bos_token_id": TOKENS.index("<s>"),
        "tokenizer.ggml.eos_token_id": TOKENS.index("</s>"),
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": TEMPLATE,
    }
