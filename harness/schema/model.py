"""What is stored about a model: how its file came to be, its workload and answers, and how it matches its original."""

from enum import StrEnum
from typing import Literal

from harness.schema.base import Frozen
from harness.schema.results import Offload

Role = Literal["projector", "draft", "adapter", "control vector"]

PROBES = {
    "contractions": "Hello world, it's a test. DON'T you think they'll've SEEN it?",
    "accents": "Caf\u00e9 cr\u00e8me, na\u00efve \u00c5ngstr\u00f6m, Stra\u00dfe, se\u00f1or, \u0141\u00f3d\u017a",
    "chinese": "\u4f60\u597d\uff0c\u4e16\u754c\u3002",
    "japanese": "\u3053\u3093\u306b\u3061\u306f",
    "korean": "\uc548\ub155\ud558\uc138\uc694",
    "scripts": "\u041f\u0440\u0438\u0432\u0435\u0442, \u0645\u0631\u062d\u0628\u0627 \U0001f999\U0001f680!",
    "digits": "7 42 123 1234 1234567, 3.14159 and 2024-01-31 cost $1,000.50 (x2  99)",
    "whitespace": "one  two   three\tfour\n\nfive \n six.\n\n\nSeven\r\neight   ",
    "code": "def f(x_1):\n    return {'a': x_1 ** 2}  # ok\n\tif (a->b != c[0]) { camelCase(); } // /usr/bin",
}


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


class ExtraModel(Frozen):
    """A GGUF that is loaded beside the model."""

    role: Role
    identity: ModelIdentity
    real_path: str | None = None
    """Without links or `..`, as a trace gives it."""
    scale: float | None = None
    offload: Offload | None = None
    """Null if it did not run, and for a control vector, which lies with its layer."""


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


class Original(Frozen):
    """What transformers made of the model's own files."""

    ids: dict[str, list[int]]
    """For each of the probes, and for its special tokens."""
    template: str | None
    other_templates: list[str] = []
    bos_token: str | None
    eos_token: str | None
    settings: dict[str, list[int]] = {}
    """For keys of a GGUF's tokenizer.ggml, the values that the model's files allow."""


class TokenizerSettings(Frozen):
    """The special tokens and the chat template of a GGUF, beside its original's."""

    found: dict[str, int]
    allowed: dict[str, list[int]]
    has_its_template: bool | None
    """Null if the original has none."""


class ZeroRun(Frozen):
    tensor: str
    bytes: int


class TensorError(Frozen):
    """Squared errors, as a share of the square of the largest value in each block of 32."""

    name: str
    type: str
    mean: float
    worst: float
    """In the worst stretch of a few thousand values."""
    worst_at: int
    """That stretch's position in the file that holds it, in bytes."""


class Comparison(Frozen):
    """A GGUF beside the 16-bit conversion of its original weights."""

    errors: tuple[TensorError, ...] = ()
    has_imatrix: bool = False
    differences: tuple[str, ...] = ()
    """The settings and shapes that differ, and the tensors that are missing."""
    not_compared: tuple[str, ...] = ()
    one_sided: tuple[str, ...] = ()
    """The settings that only one of the two files has."""


class FileWeights(Frozen):
    filename: str
    tensors: int
    not_finite: tuple[str, ...]
    zero_runs: tuple[ZeroRun, ...]
    comparison: Comparison | None = None
    why_not_compared: str | None = None
    """Set if the original's weights are known, and could not be converted."""


class ExaminedWeights(Frozen):
    files: tuple[FileWeights, ...]
    """The model, then its projector, draft model and adapters."""
    original_lacks_weights: bool = False


class Outputs(Frozen):
    """The GGUF's outputs beside those that transformers computes from the original weights."""

    gap: str | None = None
    """Why nothing was compared."""
    is_comparable: bool = False
    """The gap is this run's: such a model can be compared."""
    count: int = 0
    """The tokens or texts that were compared."""
    kl_divergence: float | None = None
    top_token: float | None = None
    cosine: float | None = None
    rank_order: float | None = None
    is_finite: bool = True
    not_compared: tuple[str, ...] = ()
