"""The canary: a small llama model whose weights are a circuit that spells READY.

Each generated token carries one of six states. Every block looks the state up, by attention, in a table of
six tokens that the chat template puts in the prompt, and its feed-forward network moves the result on to the
next block. Each step has a threshold, so the state arrives only if all heads and matrices of all blocks did
their part. Otherwise the model says "?". A Hadamard rotation spreads the circuit over the whole residual
stream, so that the kernels add up real numbers and not zeros.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

BLOCKS = 4
WIDTH = 256
HEADS = 4
HEAD_WIDTH = WIDTH // HEADS
HIDDEN = 512
STATES = 6

_TABLE = [f"<|table{state}|>" for state in range(STATES)]
_CONTROL = ["<s>", "</s>"]
_MARKERS = ["<|reply|>", *_TABLE]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TOKENS = ["<unk>", *_CONTROL, *_MARKERS, *_BYTES, "\u2581"]
_CHAIN = [TOKENS.index(token) for token in ("<|reply|>", *(_BYTES[byte] for byte in b"READY"), "</s>")]
TEMPLATE = (
    "{% for message in messages %}{{ message['content'] }}\n{% endfor %}"
    f"{{% if add_generation_prompt %}}{''.join(_TABLE)}<|reply|>{{% endif %}}"
)
PROBE_TEXT = "".join(_TABLE) + "<|reply|>READY" * 6
"""A text whose logits depend on the whole circuit."""

# Directions in the residual stream: one constant, the table tokens' codes, then a slot for each half block.
_ONE = 0
_CODE = 1
_THRESHOLD = 0.8
_SHARPNESS = 96.0


def write_canary(path: Path) -> None:
    write_model(path, canary_tensors(), {})


def canary_tensors() -> dict[str, Matrix]:
    rotation = _hadamard()
    ones = np.ones(WIDTH)
    # The blocks' norms have weights that matter, which the matrices after them undo.
    norm = np.where(np.arange(WIDTH) % 3, 2.0, -2.0)
    reading = rotation / norm
    tensors = {"token_embd.weight": _embeddings() @ rotation}
    for block in range(BLOCKS):
        query, key, value, output = _attention(2 * block)
        gate, up, down = _feed_forward(2 * block + 1)
        parts = {
            "attn_norm": norm,
            "attn_q": query @ reading,
            "attn_k": key @ reading,
            "attn_v": value @ reading,
            "attn_output": rotation @ output,
            "ffn_norm": norm,
            "ffn_gate": gate @ reading,
            "ffn_up": up @ reading,
            "ffn_down": rotation @ down,
        }
        tensors |= {f"blk.{block}.{name}.weight": matrix for name, matrix in parts.items()}
    return tensors | {"output_norm.weight": ones, "output.weight": _logits(2 * BLOCKS) @ rotation}


def _hadamard() -> Matrix:
    # Entries are exactly 1/16 and no sum above has more than two terms, so every host computes the same bits.
    matrix = np.ones((1, 1))
    while len(matrix) < WIDTH:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / math.sqrt(WIDTH)


def _slot(step: int, state: int) -> int:
    """Return the direction that holds `state` after `step` half blocks. Each step shuffles the states."""
    return 8 * (step + 1) + (state + step) % STATES


def _undo_norm(step: int) -> float:
    """RMS norm scales by the length of the stream, which holds the constant and one state for each step."""
    return math.sqrt((step + 2) / WIDTH)


def _embeddings() -> Matrix:
    matrix = np.zeros((len(TOKENS), WIDTH))
    matrix[:, _ONE] = 1
    for state in range(STATES):
        matrix[TOKENS.index(_TABLE[state]), _CODE + state] = 1
        matrix[_CHAIN[state], _slot(0, state)] = 1
    return matrix


def _attention(step: int) -> tuple[Matrix, Matrix, Matrix, Matrix]:
    query, key, value, output = (np.zeros((WIDTH, WIDTH)) for _ in range(4))
    gain = math.sqrt(_SHARPNESS * math.sqrt(HEAD_WIDTH))
    for head in range(HEADS):
        for state in range(STATES):
            # RoPE hardly turns a head's last dimensions, so the match does not depend on position.
            row = (head + 1) * HEAD_WIDTH - 1 - state
            query[row, _slot(step, state)] = gain * _undo_norm(step)
            query[row, _ONE] = -_THRESHOLD * gain * _undo_norm(step)
            key[row, _CODE + state] = gain * _undo_norm(0)
        for column in range(HEAD_WIDTH):
            state, row = column % STATES, head * HEAD_WIDTH + column
            value[row, _CODE + state] = _undo_norm(0)
            output[_slot(step + 1, state), row] = 1 / (HEADS * len(range(state, HEAD_WIDTH, STATES)))
    return query, key, value, output


def _feed_forward(step: int) -> tuple[Matrix, Matrix, Matrix]:
    gate, up, down = np.zeros((HIDDEN, WIDTH)), np.zeros((HIDDEN, WIDTH)), np.zeros((WIDTH, HIDDEN))
    # The gate opens for the state and the product is taken with it again: both must be right. The product takes in
    # the constant too, or a residual sum with the wrong sign would be undone by the next one.
    gain, threshold = 32.0, 0.5
    for unit in range(HIDDEN):
        state = unit % STATES
        gate[unit, _slot(step, state)] = gain * _undo_norm(step)
        gate[unit, _ONE] = -threshold * gain * _undo_norm(step)
        up[unit, [_slot(step, state), _ONE]] = _undo_norm(step) / 2
        down[_slot(step + 1, state), unit] = 1 / (gain * (1 - threshold) * len(range(state, HIDDEN, STATES)))
    return gate, up, down


def _logits(step: int) -> Matrix:
    matrix = np.zeros((len(TOKENS), WIDTH))
    matrix[TOKENS.index(_BYTES[ord("?")]), _ONE] = _THRESHOLD * _SHARPNESS * _undo_norm(step)
    for state in range(STATES):
        matrix[_CHAIN[state + 1], _slot(step, state)] = _SHARPNESS * _undo_norm(step)
    return matrix


def write_model(
    path: Path, tensors: Mapping[str, Matrix], metadata: Mapping[str, object], architecture: str = "llama"
) -> None:
    """Write `tensors` in Q8_0 with the canary's shape and vocabulary. `metadata` adds or replaces keys."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in {**_metadata(architecture), **metadata}.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        else:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, matrix in tensors.items():
        stored = gguf.GGMLQuantizationType.Q8_0 if matrix.ndim > 1 else gguf.GGMLQuantizationType.F32
        # Adding zero turns -0.0, which BLAS libraries disagree about, into 0.0.
        writer.add_tensor(name, gguf.quantize((matrix + 0.0).astype(np.float32), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _metadata(architecture: str) -> dict[str, object]:
    kinds = gguf.TokenType
    # Unlike control tokens, user-defined ones are found in plain text, such as PROBE_TEXT.
    special = [*[kinds.CONTROL] * len(_CONTROL), *[kinds.USER_DEFINED] * len(_MARKERS)]
    types = [kinds.UNKNOWN, *special, *[kinds.BYTE] * len(_BYTES), kinds.NORMAL]
    return {
        "general.name": "llama-harness canary",
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q8_0),
        "general.quantization_version": 2,
        f"{architecture}.context_length": 8192,
        f"{architecture}.embedding_length": WIDTH,
        f"{architecture}.block_count": BLOCKS,
        f"{architecture}.feed_forward_length": HIDDEN,
        f"{architecture}.attention.head_count": HEADS,
        f"{architecture}.attention.head_count_kv": HEADS,
        f"{architecture}.attention.layer_norm_rms_epsilon": 1e-8,
        f"{architecture}.rope.freq_base": 1e6,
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
