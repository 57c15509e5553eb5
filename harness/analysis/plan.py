"""What the device and the CPU are both asked to compute: the generated models, and the batches to decode."""

from collections.abc import Iterator
from typing import NamedTuple

ATTENTION, LOGITS = "attention", "logits"
SEQUENCES = 3
MICRO_BATCH = 512
FIRST_WORD = 259
"""A generated model's tokens before this one are for its input. The logits of the others carry its results."""
WEIGHT_TYPES = (
    *("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4"),
)
# ggml's backends choose a kernel by the number of tokens: up to 8, 32 and 64 are common limits.
_SHORT_BATCHES = (47, 19)
_TOKENS_AFTER_PROMPT = 80
_CONTEXT_STEP = 256


class Design(NamedTuple):
    """A generated model. It has a block for each weight type, and its first block has attention."""

    types: tuple[str, ...] = ("F16",)
    architecture: str = "llama"
    width: int = 512
    hidden: int = 256
    heads: int = 1
    kv_heads: int = 1
    head_size: int = 64
    experts: int = 0
    embeddings: str = "F32"

    @property
    def parts(self) -> dict[str, slice]:
        """The logits that carry each part's result, and no other part's."""
        names = (ATTENTION, *self.types)
        size = self.width // 2 // len(names)
        return {name: slice(FIRST_WORD + i * size, FIRST_WORD + (i + 1) * size) for i, name in enumerate(names)}


class Case(NamedTuple):
    name: str
    design: Design | None
    """None for the user's model."""
    prompt: int
    """The tokens of the first sequence's prompt, after which it decodes."""
    flash_attention: str | None = None
    cache_types: tuple[str | None, str | None] = (None, None)

    @property
    def context(self) -> int:
        """llama.cpp divides the context equally among the sequences."""
        return SEQUENCES * -(-(self.prompt + _TOKENS_AFTER_PROMPT) // _CONTEXT_STEP) * _CONTEXT_STEP


_HEADS_OF_64 = Design(heads=4, kv_heads=2, embeddings="Q8_0")
HEADS_OF_128 = Design(architecture="qwen3", heads=4, kv_heads=2, head_size=128, embeddings="Q4_0")
DEEP, SHALLOW = 4 * MICRO_BATCH, MICRO_BATCH
GENERATED = [
    Case("attention", _HEADS_OF_64, DEEP, "off"),
    Case("flash-attention", HEADS_OF_128, DEEP, "on"),
    Case("q8_0-cache", _HEADS_OF_64, DEEP, "on", ("q8_0", "q8_0")),
    Case("q4_0-cache", HEADS_OF_128, SHALLOW, "on", ("q4_0", "q4_0")),
    Case("wide", Design(("Q4_K",), width=2048, hidden=2304, heads=8), SHALLOW, "on"),
    Case("weights", Design(WEIGHT_TYPES), SHALLOW, "off"),
    Case("experts", Design(WEIGHT_TYPES, experts=4), SHALLOW // 2, "off"),
]


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: int
    start: int
    stop: int


class Batch(NamedTuple):
    scenario: str
    chunks: tuple[Chunk, ...]


class Token(NamedTuple):
    place_in_text: int
    sequence: int
    position: int
    has_logits: bool


def longest_prompt(context_length: int) -> int:
    return context_length - _TOKENS_AFTER_PROMPT


def batches(prompt: int) -> list[Batch]:
    """Return the batches in order. Each continues its sequences, so models that cannot forget a token work too."""
    ends = [0] * SEQUENCES

    def batch(scenario: str, *counts: int) -> Batch:
        chunks = tuple(Chunk(each, ends[each], ends[each] + count) for each, count in enumerate(counts) if count)
        for chunk in chunks:
            ends[chunk.sequence] = chunk.stop
        return Batch(scenario, chunks)

    return [
        batch(f"a prompt of {prompt} tokens", prompt),
        *(batch(f"a batch of {count} tokens", count) for count in _SHORT_BATCHES),
        *(batch(f"decoding after position {prompt}", 1) for _ in range(4)),
        batch("a batch of 3 tokens", 3),
        batch("prompts of 2 sequences in one batch", 0, 19, 19),
        *(batch(f"decoding {SEQUENCES} sequences in one batch", *[1] * SEQUENCES) for _ in range(2)),
    ]


def tokens_of(batch: Batch, stride: int) -> Iterator[Token]:
    """Logits are wanted for the last token of each chunk, and for every `stride` tokens before it."""
    for sequence, start, stop in batch.chunks:
        for position in range(start, stop):
            yield Token(place_in_text(sequence, position), sequence, position, (stop - 1 - position) % stride == 0)


def place_in_text(sequence: int, position: int) -> int:
    """Each sequence has the text's first token, which many models need, and then its own part of the text."""
    return position and position + 211 * sequence
