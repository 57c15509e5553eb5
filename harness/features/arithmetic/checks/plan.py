"""What a backend is asked to compute: the generated models, and the batches to decode."""

import math
from collections.abc import Iterator
from pathlib import PurePath
from typing import Literal, NamedTuple

ATTENTION, EMBEDDINGS, LOGITS = "attention", "embeddings", "logits"
SEQUENCES = 3
MICRO_BATCH = 512
FIRST_WORD = 259
"""A generated model's tokens before this one are for its input. The logits of the others carry its results."""
# Some GPUs round the activations coarsely for the last three. There, no other block's input is disturbed.
WEIGHT_TYPES = (
    *("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
    *("TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "F8_E4M3", "MXFP4", "NVFP4"),
)
RARE_TYPES = ("TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "F8_E4M3", "NVFP4")
"""A healthy backend may accept one of these, and then find that it has no kernel for it."""
_TOKENS_AFTER_PROMPT = 96
_CONTEXT_STEP = 256
_DECODED = 16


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
    shows_embeddings: bool = False
    """They are random blocks, which do not cancel, and so they decide all logits."""

    @property
    def parts(self) -> dict[str, slice]:
        """The logits that carry each part's result, and no other part's."""
        names = (ATTENTION, *self.types)
        size = self.width // 2 // len(names)
        return {name: slice(FIRST_WORD + i * size, FIRST_WORD + (i + 1) * size) for i, name in enumerate(names)}


class Case(NamedTuple):
    name: str
    design: Design | None
    """None for the model at `path`, or else the user's."""
    prompt: int
    """The tokens of the first sequence's prompt, after which it decodes."""
    flash_attention: str | None = None
    """None for the recipe's setting."""
    cache_types: tuple[str | None, str | None] = (None, None)
    is_brief: bool = False
    """It has only a prompt and single tokens, which need two kernels for each weight type."""
    is_unified: bool = False
    """All sequences share one KV cache and only the mask keeps them apart, as in llama-server by default."""
    device: str | None = None
    """The one device to use. None leaves the choice to the recipe."""
    left_out: tuple[str, ...] = ()
    """The weight types, or the part of the prompt, that were taken out."""
    side: Literal["device", "cpu"] = "device"
    """What computes it."""
    against: Literal["reference", "cpu"] = "reference"
    repacks: bool = True
    """The CPU has other kernels for weights that it has put in another order."""
    variant: str | None = None
    """The variant of the CPU backend to load, in place of the best."""
    is_emulated: bool = False
    needs_qemu: bool = False
    """The CPU that the recipe runs on cannot execute the variant."""
    path: PurePath | None = None

    @property
    def is_users(self) -> bool:
        return not (self.design or self.path)

    def emulated(self) -> "Case":
        """qemu computes about a hundred times more slowly."""
        return self._replace(prompt=35, is_brief=True, is_emulated=True)

    @property
    def context(self) -> int:
        """llama.cpp divides the context equally among the sequences. A full cache is contiguous, and would get other
        kernels than a cache in real use, so one step of it stays empty."""
        return SEQUENCES * (math.ceil((self.prompt + _TOKENS_AFTER_PROMPT) / _CONTEXT_STEP) + 1) * _CONTEXT_STEP


# The fifth micro-batch puts enough positions past 2048 for the loss of them to show.
DEEP, SHALLOW = 4 * MICRO_BATCH + 128, MICRO_BATCH
_HEADS_OF_64 = Design(width=256, heads=4, kv_heads=2, embeddings="Q8_0")
QUICK = Case("quick", _HEADS_OF_64._replace(embeddings="F32"), 128, is_brief=True)
QUICK_UNFUSED = QUICK._replace(name="quick-unfused", flash_attention="off")
CONTROL = QUICK._replace(name="control", side="cpu")

_HEADS_OF_128 = Design(architecture="qwen3", heads=8, kv_heads=2, head_size=128, embeddings="Q4_0")
_WIDE = Design(("Q4_K", "Q8_0", "F16"), width=4096, hidden=4352, heads=16, kv_heads=4, head_size=128)
# An odd number of blocks in each row, and rows that fill no whole number of vector registers.
_OF_32 = ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4")
_TAILS = Design(_OF_32, width=416, hidden=160, heads=2, head_size=80)
_EXPERT_TYPES = ("F16", "Q4_0", "Q8_0", "Q4_K", "Q6_K", "MXFP4")

FOR_A_GPU = (
    Case("attention", _HEADS_OF_128, DEEP, "off"),
    Case("flash-attention", _HEADS_OF_128, DEEP, "on"),
    Case("q8_0-cache", _HEADS_OF_128, DEEP, "on", ("q8_0", "q8_0")),
    Case("q4_0-cache", _HEADS_OF_64, DEEP, "on", ("q4_0", "q4_0")),
    Case("unified-cache", _HEADS_OF_128, DEEP, "on", is_unified=True),
    Case("wide", _WIDE, SHALLOW, "on"),
    Case("weights", Design(WEIGHT_TYPES), SHALLOW, "on"),
    Case("tails", _TAILS, 128, "on"),
    Case("experts", Design(WEIGHT_TYPES, experts=4), SHALLOW, "off", is_unified=True),
)

FOR_THE_CPU = tuple(
    case._replace(side="cpu")
    for case in (
        Case("weights", Design(WEIGHT_TYPES), 275, "on"),  # more than one tile of 256, and rows left over
        Case("weights-as-stored", Design(WEIGHT_TYPES), 67, "off", is_brief=True, repacks=False),
        Case("tails", _TAILS._replace(embeddings="BF16"), 128, "on", repacks=False),
        Case("experts", Design(_EXPERT_TYPES, experts=4), 128, "on", is_unified=True),
        Case("attention", _HEADS_OF_64, DEEP, "off"),
        Case("flash-attention", _HEADS_OF_128._replace(width=256, heads=2, kv_heads=1), DEEP, "on"),
        Case("q8_0-cache", _HEADS_OF_64._replace(embeddings="F16"), SHALLOW, "on", ("q8_0", "q8_0")),
        Case("q4_0-cache", _HEADS_OF_64, 128, "on", ("q4_0", "q4_0")),
    )
)

# Lavapipe computes about 1 GFLOP a second on a core, and takes from seconds to many minutes to compile one kernel.
_SLOW_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", *RARE_TYPES)
_QUICK_TYPES = tuple(kind for kind in WEIGHT_TYPES if kind not in _SLOW_TYPES)
FOR_SOFTWARE = (
    Case("attention", _HEADS_OF_64, DEEP, "off"),
    Case("flash-attention", _HEADS_OF_64._replace(architecture="qwen3", embeddings="Q4_0"), DEEP, "on"),
    Case("q8_0-cache", _HEADS_OF_64, 128, "on", ("q8_0", "q8_0"), is_brief=True),
    Case("q4_0-cache", _HEADS_OF_64, 128, "on", ("q4_0", "q4_0"), is_brief=True),
    Case("unified-cache", _HEADS_OF_64, 128, "on", is_unified=True),
    Case("wide", Design(("Q8_0",), hidden=2304), SHALLOW, "off", is_unified=True),
    Case("weights", Design(_QUICK_TYPES), 128, "off", is_brief=True, left_out=_SLOW_TYPES),
    Case("experts", Design(_EXPERT_TYPES, experts=4), 256, "off", is_brief=True),
)


def for_the_cpu_once(embeddings: str | None, cache_types: tuple[str | None, str | None]) -> Iterator[Case]:
    """Embeddings and caches are converted by code that all variants share. Each type takes a process, so only the
    commonest are tried, and those of the user's model and recipe."""
    covered = {
        None,
        *(each for case in FOR_THE_CPU if case.design for each in (case.design.embeddings, *case.cache_types)),
    }
    for kind in dict.fromkeys(("Q4_K", "Q6_K", embeddings)):
        if kind in WEIGHT_TYPES and kind not in covered:
            design = Design(embeddings=kind, shows_embeddings=True)
            yield Case(f"{kind}-embeddings", design, 32, is_brief=True, side="cpu")
    if set(cache_types) - covered - {"f16"}:
        yield Case("recipe-cache", _HEADS_OF_64, 128, "on", cache_types, is_brief=True, side="cpu")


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


def prompt_for(model_bytes: int, context_length: int | None, is_software: bool) -> int:
    """Return the prompt's length for the user's model. From these sizes on, a long one takes many minutes."""
    large, shorter = (20 << 20, QUICK.prompt) if is_software else (10 << 30, SHALLOW)
    prompt = DEEP if model_bytes < large else shorter
    return max(1, min(prompt, context_length - _TOKENS_AFTER_PROMPT)) if context_length else prompt


def batches(case: Case) -> list[Batch]:
    """Return the batches in order. Each continues its sequences, so models that cannot forget a token work too."""
    ends = [0] * SEQUENCES

    def batch(scenario: str, *counts: int) -> Batch:
        chunks = tuple(Chunk(each, ends[each], ends[each] + count) for each, count in enumerate(counts) if count)
        for chunk in chunks:
            ends[chunk.sequence] = chunk.stop
        return Batch(scenario, chunks)

    first = [
        batch(f"a prompt of {case.prompt} tokens", case.prompt),
        *(batch(f"decoding after {case.prompt} tokens", 1) for _ in range(_DECODED)),
    ]
    if case.is_brief:
        return first
    return [
        *first,
        # Backends choose a kernel by the number of tokens: up to 8, 32 and 64 are common limits.
        *(batch(f"a batch of {count} tokens", count) for count in (47, 19, 3)),
        batch("prompts of 2 sequences in one batch", 0, 12, 12),
        # Sequences of equal length would have equal masks.
        batch("a batch that continues another sequence", 0, 0, 3),
        *(batch(f"decoding {SEQUENCES} sequences in one batch", *[1] * SEQUENCES) for _ in range(4)),
    ]


def tokens_of(batch: Batch, stride: int) -> Iterator[Token]:
    """Logits are wanted for the last token of each chunk, and for every `stride` tokens before it."""
    for sequence, start, stop in batch.chunks:
        for position in range(start, stop):
            yield Token(place_in_text(sequence, position), sequence, position, (stop - 1 - position) % stride == 0)


def place_in_text(sequence: int, position: int) -> int:
    """Each sequence has the text's first token, which many models need, and then its own part of the text."""
    return position and position + 211 * sequence
