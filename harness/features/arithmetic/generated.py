"""Small models with random weights, in which each weight type's result reaches logits of its own.

Call the two halves of the residual stream a and b, with b reversed. Embeddings have b = -a, and every block writes
b = a, into a few dimensions that no other block uses. The output matrix reads a + b, which cancels the embedding and
leaves what each block wrote. Blocks write little, so each sees nearly the same dense input: errors neither add up
through the model nor hide behind other blocks' results. The router reads a - b, where the embedding names its
experts by wide margins, so that rounding cannot change the choice.
"""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from harness.features.arithmetic.checks.plan import ATTENTION, FIRST_WORD, Design
from harness.ggml_types import TENSOR_TYPES, TYPE_NUMBERS
from harness.models.tensor_data import decode
from harness.models.writer import Tensor, write_gguf
from harness.system import cache, files
from harness.system.progress import SILENT

# These types have a second factor after the scale. At this multiple of the scale, the weights' mean is zero.
_MINIMUM = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}
_SMALLEST_NORMAL = 2.0**-14
_WRITTEN = 0.25
"""The size of a block's result, beside embeddings of size 1."""
_SHARPNESS = 2.0
"""The spread of the attention scores. At 2, a few dozen of 2000 positions decide the result."""
_EXPERTS_USED = 2
TEXT = "".join(chr(33 + byte % 94) for byte in hashlib.shake_128().digest(4096))
"""What these models read, a token for each character. In prose a few characters would decide the mean error."""


def generated_model(design: Design) -> Path:
    """Return the model's file, which is written once for each design and each version of this code."""
    key = hashlib.sha256(Path(__file__).read_bytes() + repr((design, design.parts)).encode()).hexdigest()
    path = cache.entry("generated", f"{key[:16]}.gguf")
    with cache.making(path, SILENT):
        # A damaged model would be blamed on the backend.
        if not (path.is_file() and files.read_fact(path.with_suffix(".sha256")) == files.sha256(path)):
            write_generated(path, design)
            files.write_text(path.with_suffix(".sha256"), files.sha256(path))
    return path


def write_generated(path: Path, design: Design) -> None:
    writer = gguf.GGUFWriter(None, design.architecture)
    _add_shape(writer, design)
    _add_vocabulary(writer, design)
    tensors = _tensors(design, np.random.default_rng(0))
    write_gguf(path, writer, ((f"{name}.weight", data, kind) for name, data, kind in tensors))


def _tensors(design: Design, random: np.random.Generator) -> Iterator[Tensor]:
    half = design.width // 2
    embeddings = random.normal(size=(FIRST_WORD + half, half))
    embeddings[:, : design.experts] = random.permuted(np.tile(np.arange(design.experts), (len(embeddings), 1)), axis=1)
    if design.shows_embeddings:
        yield (
            "token_embd",
            random_matrix(design.embeddings, len(embeddings), design.width, 1, random),
            design.embeddings,
        )
    else:
        yield _stored("token_embd", np.hstack([embeddings, -embeddings[:, ::-1]]), design.embeddings)
    for block, kind in enumerate(design.types):
        for name, data, stored in (*_attention(design, block, random), *_feed_forward(design, kind, random)):
            yield f"blk.{block}.{name}", data, stored
    yield _stored("output_norm", np.ones(design.width), "F32")
    reading = np.vstack([np.zeros((FIRST_WORD, half)), np.eye(half)]) / (2 * _WRITTEN)
    yield _stored("output", np.hstack([reading, reading[:, ::-1]]), "F16")


def _attention(design: Design, block: int, random: np.random.Generator) -> Iterator[Tensor]:
    queries, keys = design.heads * design.head_size, design.kv_heads * design.head_size
    yield _stored("attn_norm", _norm(design, random), "F32")
    yield "attn_q", random_matrix("F16", queries, design.width, _SHARPNESS, random), "F16"
    yield "attn_k", random_matrix("F16", keys, design.width, 1, random), "F16"
    yield "attn_v", random_matrix("F16", keys, design.width, 1, random), "F16"
    if design.architecture == "qwen3":
        yield _stored("attn_q_norm", random.uniform(0.8, 1.2, design.head_size) * _SHARPNESS, "F32")
        yield _stored("attn_k_norm", random.uniform(0.8, 1.2, design.head_size), "F32")
    output = _writing(design, ATTENTION, "F16", queries, _WRITTEN / math.sqrt(queries), random)
    yield "attn_output", output if block == 0 else np.zeros_like(output), "F16"


def _feed_forward(design: Design, kind: str, random: np.random.Generator) -> Iterator[Tensor]:
    norm, count = _norm(design, random), design.experts or 1
    yield _stored("ffn_norm", norm, "F32")
    size = 1.5 * _WRITTEN / math.sqrt(design.hidden)
    matrices = {
        "ffn_gate": [random_matrix(kind, design.hidden, design.width, 1, random) for _ in range(count)],
        "ffn_up": [random_matrix(kind, design.hidden, design.width, 1, random) for _ in range(count)],
        "ffn_down": [_writing(design, kind, kind, design.hidden, size, random) for _ in range(count)],
    }
    for name, each in matrices.items():
        yield (f"{name}_exps", np.stack(each), kind) if design.experts else (name, each[0], kind)
    if design.experts:
        choice = np.eye(design.experts, design.width // 2) / 4
        yield _stored("ffn_gate_inp", np.hstack([choice, -choice[:, ::-1]]) / norm, "F32")


def _norm(design: Design, random: np.random.Generator) -> NDArray[np.float64]:
    """Return weights after which a matrix of size 1 gives results of size 1."""
    signs: NDArray[np.float64] = random.choice([-1.0, 1.0], design.width)
    return random.uniform(0.8, 1.2, design.width) * signs / math.sqrt(design.width)


def _writing(
    design: Design, part: str, kind: str, columns: int, size: float, random: np.random.Generator
) -> NDArray[np.uint8]:
    """Return a matrix that writes to the part's dimensions alone. Bytes of zero are zeros in every type."""
    start, stop = (end - FIRST_WORD for end in (design.parts[part].start, design.parts[part].stop))
    rows = np.pad(random_matrix(kind, stop - start, columns, size, random), ((start, design.width // 2 - stop), (0, 0)))
    return np.vstack([rows, rows[::-1]])


def _stored(name: str, values: NDArray[Any], kind: str) -> Tensor:
    return name, gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[kind]), kind


def _add_shape(writer: gguf.GGUFWriter, design: Design) -> None:
    writer.add_name("llama-harness generated")
    writer.add_context_length(32768)
    writer.add_embedding_length(design.width)
    writer.add_block_count(len(design.types))
    writer.add_feed_forward_length(design.hidden)
    writer.add_head_count(design.heads)
    writer.add_head_count_kv(design.kv_heads)
    writer.add_key_length(design.head_size)
    writer.add_value_length(design.head_size)
    writer.add_rope_dimension_count(design.head_size)
    writer.add_rope_freq_base(1e4)
    writer.add_layer_norm_rms_eps(1e-6)
    if design.experts:
        writer.add_expert_count(design.experts)
        writer.add_expert_used_count(_EXPERTS_USED)


def _add_vocabulary(writer: gguf.GGUFWriter, design: Design) -> None:
    kinds, words = gguf.TokenType, [f"word{number:04}" for number in range(design.width // 2)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(words)])
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(False)
    writer.add_chat_template("{% for message in messages %}{{ message['content'] }}{% endfor %}")


def random_matrix(kind: str, rows: int, columns: int, size: float, random: np.random.Generator) -> NDArray[np.uint8]:
    """Return each row's bytes. The weights' spread is `size`, or more where a scale would otherwise be subnormal."""
    number = TYPE_NUMBERS[kind]
    _, values, block_bytes, _ = TENSOR_TYPES[number]
    if kind == "F8_E4M3":
        levels, wanted = decode(np.arange(127, dtype=np.uint8), number), random.normal(0, size, (rows, columns))
        return (np.searchsorted(levels, np.abs(wanted)) + 128 * (wanted < 0)).astype(np.uint8)
    if values == 1:
        return _stored("", random.normal(0, size, (rows, columns)), kind)[1].view(np.uint8)
    blocks = random.integers(0, 256, (rows * columns // values, block_bytes), np.uint8)
    if kind == "Q8_0":
        blocks[blocks == 0x80] = 0  # no quantizer writes -128, and kernels that negate a weight rely on that
    elif kind in ("TQ1_0", "TQ2_0"):  # not every byte stands for three levels
        blocks = _stored("", random.integers(-1, 2, (len(blocks), values)), kind)[1]
    sample = _with_scales(kind, blocks[:64].copy(), np.ones(len(blocks[:64])))
    scale = max(size / float(decode(sample, number).std()), _SMALLEST_NORMAL * math.sqrt(2))
    return _with_scales(kind, blocks, scale * 2 ** random.uniform(-0.5, 0.5, len(blocks))).reshape(rows, -1)


def _with_scales(kind: str, blocks: NDArray[np.uint8], scales: NDArray[np.float64]) -> NDArray[np.uint8]:
    if kind == "MXFP4":  # a power of two
        blocks[:, 0] = 127 + np.round(np.log2(scales))
    elif kind == "NVFP4":  # four 8-bit floats, with eight steps to a power of two
        blocks[:, :4] = np.maximum(56 + np.round(8 * np.log2(scales)), 8)[:, None] + blocks[:, :4] % 4
    elif kind == "IQ1_M":  # in the high four bits of its last four 16-bit words
        bits = scales.astype("<f2").view("<u2")[:, None] >> np.arange(0, 16, 4)
        blocks[:, 49::2] = blocks[:, 49::2] & 0x0F | (bits & 0x0F) << 4
    else:
        factors = np.outer(scales, [1, _MINIMUM[kind]] if kind in _MINIMUM else [1]).astype("<f2").view(np.uint8)
        start = TENSOR_TYPES[TYPE_NUMBERS[kind]].scales[0]
        blocks[:, start : start + factors.shape[1]] = factors
    return blocks
