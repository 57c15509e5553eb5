"""What the arithmetic witness stores: how far the device's logits are from the CPU's, case by case."""

from typing import Literal

from harness.schema.base import Frozen


class Errors(Frozen):
    """Normalised mean squared errors. Null stands for logits that are not all finite, or are all equal."""

    scenario: str
    part: str
    """A weight type or `attention` in a generated model, and `logits` in the user's."""
    rows: int
    mean: float | None
    worst: float | None


class Divergence(Frozen):
    tensor: str
    operation: str
    """With the types and shapes of its inputs and its result."""
    error: float | None


class ComparedCase(Frozen):
    """Its two processes are arithmetic-NAME-device and arithmetic-NAME-cpu."""

    name: str
    method: Literal["probe", "server"] | None = "probe"
    """Null if these binaries offer no way to get logits."""
    gap: str | None = None
    """Why there are no errors."""
    errors: tuple[Errors, ...] = ()
    on_host: tuple[str, ...] = ()
    """The parts that the device's process computed on the host."""
    left_out: tuple[str, ...] = ()
    """What these binaries could not run, or a software device is too slow to compile."""
    rounding_types: tuple[str, ...] = ()
    """The model's weight types for whose products some devices round the activations coarsely."""
    has_experts: bool = False
    divergence: Divergence | None = None


class ComparedLogits(Frozen):
    cases: tuple[ComparedCase, ...]
