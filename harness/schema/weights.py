"""What is stored for the checks that hold a GGUF to its original."""

from harness.schema.base import Frozen

PROBES = {
    "contractions": "Hello world, it's a test. DON'T you think they'll've SEEN it?",
    "accents": "Caf\u00e9 cr\u00e8me, na\u00efve \u00c5ngstr\u00f6m, Stra\u00dfe, se\u00f1or, \u0141\u00f3d\u017a",
    "cjk": "\u4f60\u597d\uff0c\u4e16\u754c\u3002\u3053\u3093\u306b\u3061\u306f \uc548\ub155\ud558\uc138\uc694",
    "scripts": "\u041f\u0440\u0438\u0432\u0435\u0442, \u0645\u0631\u062d\u0628\u0627 \U0001f999\U0001f680!",
    "digits": "7 42 123 1234 1234567, 3.14159 and 2024-01-31 cost $1,000.50 (x2  99)",
    "whitespace": "one  two   three\tfour\n\nfive \n six.\n\n\nSeven\r\neight   ",
    "code": "def f(x_1):\n    return {'a': x_1 ** 2}  # ok\n\tif (a->b != c[0]) { camelCase(); } // /usr/bin",
}


class Original(Frozen):
    """What transformers made of the model's own files."""

    ids: dict[str, list[int]]
    """For each of the probes, and for its special tokens."""
    template: str | None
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
