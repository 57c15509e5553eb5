"""What is stored for the checks `weights` and `outputs`."""

from harness.schema.base import Frozen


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
    count: int = 0
    """The tokens or texts that were compared."""
    kl_divergence: float | None = None
    top_token: float | None = None
    cosine: float | None = None
    rank_order: float | None = None
    is_finite: bool = True
    not_compared: tuple[str, ...] = ()
