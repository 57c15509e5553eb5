"""The `run` section of a recipe: one vocabulary of settings for llama-cli, llama-server and llama-bench."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from harness.schema.base import Frozen
from harness.schema.values import (
    ANY_CASE,
    COMMAS,
    Count,
    Name,
    Natural,
    Scalar,
    Seconds,
    Text,
    lower,
    on_or_off,
    shaped,
)

DEFAULT_BATCH, DEFAULT_MICRO_BATCH = 2048, 512
PRIORITIES = {"low": -1, "normal": 0, "medium": 1, "high": 2, "realtime": 3}


def _count_or(words: str) -> WrapValidator:
    def check(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(lower(value))
        except ValueError:
            raise ValueError(f"{value!r} is not a number of layers{words}") from None

    return WrapValidator(check)


def _priority(value: object) -> object:
    return {str(number): name for name, number in PRIORITIES.items()}.get(str(value), lower(value))


Switch = Annotated[Literal["on", "off", "auto"], BeforeValidator(on_or_off, json_schema_input_type=str | bool)]
CacheType = Annotated[str, ANY_CASE, shaped(r"\w+", "is not a type such as f16 or q8_0")]
Device = Annotated[str, shaped(r"\w[\w:.\[\]-]*", "is not a device's name, such as CUDA0")]
Mask = Annotated[Scalar, ANY_CASE, shaped("(0x)?0*[1-9a-f][0-9a-f]*", "is not a mask in hex, such as 0xF0")]
Priority = Annotated[
    Literal["low", "normal", "medium", "high", "realtime"], BeforeValidator(_priority, json_schema_input_type=str | int)
]


class RunSettings(Frozen):
    """A setting that is null is left to llama.cpp."""

    prompt: Text = "Return the word READY."
    tokens: Count = 16
    """The most tokens to generate."""
    context: Count = 2048
    gpu_layers: Annotated[Natural | Literal["all", "auto"], _count_or(", 'all' or 'auto'")] = "all"
    """`auto` lets llama.cpp fit the model to the devices' free memory. Otherwise fitting is off."""
    devices: Annotated[tuple[Device, ...], COMMAS] = ()
    tensor_split: Annotated[tuple[Annotated[float, Field(ge=0, le=1e6)], ...], COMMAS] = ()
    """Each device's share of the layers."""
    cpu_moe: Annotated[Natural | Literal["all"], _count_or(" or 'all'")] | None = None
    """The layers whose experts stay on the CPU."""
    threads: Annotated[int, Field(ge=1, le=512)] | None = None
    batch_threads: Annotated[int, Field(ge=1, le=512)] | None = None
    batch: Count | None = None
    micro_batch: Count | None = None
    flash_attention: Switch | None = None
    cache_type_k: CacheType | None = None
    cache_type_v: CacheType | None = None
    mmap: bool | None = None
    mlock: bool | None = None
    cpu_mask: Mask | None = None
    cpu_strict: bool | None = None
    priority: Priority | None = None
    poll: Annotated[int, Field(ge=0, le=100)] | None = None
    slots: Annotated[int, Field(ge=1, le=256)] | None = None
    """The requests that llama-server works on at once."""
    continuous_batching: bool | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32 - 1)] = 42
    timeout: Seconds = 900
    emulate: Annotated[str, shaped(r"\w[\w.,+=-]*", "is not a CPU model of qemu, such as Nehalem")] | None = None
    """Run the programs on this CPU model of qemu-user. Such a run gives no speeds, and does not stand for hardware."""
    args: tuple[Scalar, ...] = ()
    """Passed on as they are. The programs run in an empty folder, so paths must be absolute."""
    env: dict[Name, Scalar] = {}

    def changed(self, changes: Mapping[str, Any]) -> "RunSettings":
        """A copy with other settings. A variable is named `env.NAME`. Raises pydantic's `ValidationError`."""
        env = {key.removeprefix("env."): value for key, value in changes.items() if key.startswith("env.")}
        own = {key: value for key, value in changes.items() if not key.startswith("env.")}
        return RunSettings.model_validate({**self.model_dump(), **own, "env": {**self.env, **env}})


_NOT_SETTINGS = ("prompt", "tokens", "seed", "timeout", "emulate", "args", "env")
SETTINGS = tuple(name for name in RunSettings.model_fields if name not in _NOT_SETTINGS)
"""The vocabulary: what can change the speed."""
OF_A_SERVER = ("slots", "continuous_batching")
