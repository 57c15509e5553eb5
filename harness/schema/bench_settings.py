"""The `bench` section of a recipe."""

from itertools import product
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from harness.schema.base import Frozen
from harness.schema.values import ANY_CASE, COMMAS, Count, Name, Natural, Quantization, Scalar, Share, Text

MAX_POINTS = 256

Phase = Literal["prefill", "decode", "server"]
Depths = Annotated[tuple[Natural, ...], COMMAS]


def _dotted(value: Any) -> Any:
    """`env: {NAME: [...]}` is `env.NAME: [...]`, and `run.threads` is `threads`."""
    if not isinstance(value, dict):
        return value
    variables = value["env"] if isinstance(value.get("env"), dict) else None
    rest = {key.removeprefix("run."): each for key, each in value.items() if key != "env" or variables is None}
    return rest | {f"env.{name}": each for name, each in (variables or {}).items()}


class Prefill(Frozen):
    tokens: Count = 512
    depths: Depths = (0,)
    """The tokens already in the context. An empty list leaves the test out."""


class Decode(Frozen):
    tokens: Count = 128
    depths: Depths = (0, 512)


class Load(Frozen):
    callers: Annotated[tuple[Annotated[int, Field(ge=1, le=256)], ...], Field(min_length=1), COMMAS] = (1, 2, 4)
    prompt_tokens: Count = 128
    tokens: Count = 64
    """Generated for each request."""


class Reference(Frozen):
    """A speed that one kind of host should reach."""

    host: Text
    """Words in the name of the device that holds the weights, or of the CPU if none does."""
    tokens_per_second: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    tolerance: Share = 0.1
    test: Annotated[Phase, ANY_CASE] = "decode"
    depth: Natural = 0
    conditions: dict[Name, Scalar] = {}
    """As in a row of `bench`, which writes references.yaml to copy from."""


class BenchSettings(Frozen):
    prefill: Prefill = Prefill()
    decode: Decode = Decode()
    repetitions: Annotated[int, Field(ge=1, le=1000)] = 5
    sweep: Annotated[
        dict[Name, Annotated[tuple[Scalar, ...], Field(min_length=1), COMMAS]],
        BeforeValidator(_dotted, json_schema_input_type=dict[str, Any]),
    ] = {}
    """Values for settings of `run`, or for `env.NAME`. Every combination is measured."""
    server: Load | None = None
    """With this section, llama-server is measured in place of llama-bench."""
    quants: Annotated[tuple[Quantization, ...], COMMAS] = ()
    text: Text | None = None
    """A file on which the quantizations' loss is measured."""
    references: tuple[Reference, ...] = ()

    def points(self) -> list[dict[str, str]]:
        return [dict(zip(self.sweep, values, strict=True)) for values in product(*self.sweep.values())]
