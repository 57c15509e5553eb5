"""What `compare` stores about each side, and the changes that it finds between them."""

import re

from harness.schema.base import Frozen
from harness.schema.recipe import Part
from harness.schema.results import Check, Offload


class Change(Frozen):
    name: str
    """Its part, a dot, and what changed. A recipe accepts it by this name."""
    summary: str
    blocks: bool = False
    hint: str = ""
    a: str | None = None
    b: str | None = None
    """The two texts, where they are worth showing side by side."""
    excuse: str | None = None
    """Why a change that would block does not."""

    @property
    def part(self) -> str:
        return self.name.partition(".")[0]


def is_named(name: str, pattern: str) -> bool:
    """A name also stands for all the changes below it."""
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*") + r"(\..*)?", name, re.DOTALL))


class Options(Frozen):
    """What llama-server makes of flags and variables."""

    help: dict[str, str]
    """Each entry of --help, by each of its flags."""
    rejected: dict[str, str]
    ignored: dict[str, str]
    """Of the recipe's flags and variables, each with what shows that."""


class Shape(Frozen):
    status: int
    fields: dict[str, str] = {}
    """The type of each field of the answer, by its path."""


class Tokenized(Frozen):
    text: str
    ids: tuple[int, ...]
    is_original: bool | None = None
    """Whether the original tokenizer, or Jinja, gives the same. Null if that is not known."""


class Reply(Frozen):
    question: str
    text: str
    right: bool | None = None
    error: str | None = None


class Answers(Frozen):
    """A field is empty if its part was not asked for, or does not suit the model."""

    props: dict[str, str] = {}
    shapes: dict[str, Shape] = {}
    tokens: dict[str, Tokenized] = {}
    prompts: dict[str, Tokenized] = {}
    sequence: tuple[int, ...] = ()
    likely: dict[int, dict[int, float]] = {}
    """After this many tokens of `sequence`, the probabilities of the likeliest next ones."""
    vectors: tuple[tuple[float | None, ...], ...] = ()
    replies: dict[str, Reply] = {}
    host_bytes: int | None = None
    """Allocated and touched, beside the weights."""
    device_bytes: int | None = None
    error: str | None = None
    """Why the server gave no more answers."""


class Side(Frozen):
    has_line: bool
    settings: dict[str, str]
    """By a key of the recipe, a flag or a variable."""
    binaries: dict[str, str]
    """The hashes of the programs and libraries."""
    model: str
    quantization: str | None
    ranks: bool
    offload: Offload
    checks: tuple[Check, ...]
    """Those of its own record."""
    options: Options | None = None
    answers: Answers | None = None
    """These two are null if it has no llama-server."""


OF_A_SERVER: tuple[Part, ...] = ("flags", "defaults", "api", "tokens", "logits", "embeddings", "held_out", "memory")
