"""What a model is asked to do, and what is stored of its answers where those are not text."""

from enum import StrEnum

from harness.schema.base import Frozen


class Workload(StrEnum):
    CHAT = "chat"
    COMPLETION = "completion"
    ENCODER_DECODER = "encoder-decoder"
    EMBEDDING = "embedding"
    RERANK = "rerank"
    VISION = "vision"

    @property
    def generates(self) -> bool:
        return self not in (Workload.EMBEDDING, Workload.RERANK)

    @property
    def uses_template(self) -> bool:
        return self in (Workload.CHAT, Workload.VISION)


ENCODERS = (
    *("bert", "modern-bert", "nomic-bert", "nomic-bert-moe", "neo-bert", "jina-bert-v2", "jina-bert-v3", "eurobert"),
    *("gemma-embedding", "gemma-embedding2", "llama-embed", "t5encoder"),
)
"""The architectures that read a whole input at once, and generate nothing."""


class Results(Frozen):
    """What a server computed for the fixed inputs of a workload. Null stands for NaN or infinity."""

    rows: tuple[tuple[float | None, ...], ...]
    """An embedding for each text, or one row with each document's score."""


class Token(Frozen):
    id: int
    likely: dict[int, float]
    """The logarithms of the probabilities of the likeliest tokens in its place."""


class Description(Frozen):
    """What a model said about one image."""

    text: str
    tokens: tuple[Token, ...]


class Answers(Frozen):
    """What a workload's requests gave, beside any reply to the prompt."""

    results: Results | None = None
    images: tuple[Description, ...] = ()
    """For the first image, the second, and the first again."""
