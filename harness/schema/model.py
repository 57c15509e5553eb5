"""How a model file came to be."""

from typing import Literal

from harness.schema.base import Frozen
from harness.schema.offload import Offload


class LineageStep(Frozen):
    """One thing that the harness did. Each step's inputs are an earlier one's outputs, or the user's files."""

    step: Literal["download", "unpack", "convert", "imatrix", "quantize"]
    repository: str | None = None
    revision: str | None = None
    """The repository's commit, also where a branch was asked for."""
    tool: str | None = None
    commit: str | None = None
    """llama.cpp's. Null for binaries built elsewhere."""
    tool_files: dict[str, str] = {}
    """The SHA-256 of the program and its libraries."""
    packages: dict[str, str] = {}
    """The versions of the Python packages that the tool ran with."""
    arguments: tuple[str, ...] = ()
    inputs: dict[str, str] = {}
    """The SHA-256 of each file, by name."""
    outputs: dict[str, str] = {}


class Shard(Frozen):
    filename: str
    bytes: int
    sha256: str


class Tokenizer(Frozen):
    model: str | None
    pre: str | None
    vocab_size: int | None
    sha256: str | None
    """Over every `tokenizer.ggml.*` key, so it is the same for all quantizations of one model."""


class ModelIdentity(Frozen):
    filename: str
    path: str | None = None
    """Where the file was, on the host that read it."""
    bytes: int
    """Of all shards together."""
    sha256: str
    """Of the file. For a split model, of the shards' hashes, one to a line."""
    sha256_remembered: bool = False
    """It was taken on an earlier run, and the file's size, inode and times are as they were then."""
    architecture: str | None
    quantization: str | None
    shards: tuple[Shard, ...]
    """Every file of a split model. Empty for a model in one file."""
    declared: dict[str, str]
    """The origin that the file's metadata claims. Nothing checks it."""
    left_out: tuple[str, ...] = ()
    """The parts of the original model, where that is known, that neither this GGUF nor a projector holds."""
    lineage: tuple[LineageStep, ...] = ()
    """The steps by which the harness made the file. Empty for a GGUF that it was given."""
    tokenizer: Tokenizer
    chat_template_sha256: str | None


Role = Literal["projector", "draft", "adapter", "control vector"]


class ExtraModel(Frozen):
    """A GGUF that is loaded beside the model."""

    role: Role
    identity: ModelIdentity
    scale: float | None = None
    offload: Offload | None = None
    """Null if it did not run, and for a control vector, which lies with its layer."""
