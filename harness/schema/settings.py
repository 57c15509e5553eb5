"""The `run`, `server` and `bench` sections of a recipe.

`run` is one vocabulary of settings for llama-cli, llama-server and llama-bench.
"""

import ipaddress
import shlex
from collections.abc import Mapping
from itertools import product
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from harness.ggml_types import FILE_TYPES
from harness.schema.base import ANY_CASE, COMMAS, Count, Frozen, Name, Natural, Scalar, Share, Text, lower, shaped
from harness.schema.soak import SoakSettings

DEFAULT_BATCH, DEFAULT_MICRO_BATCH = 2048, 512
PRIORITIES = {"low": -1, "normal": 0, "medium": 1, "high": 2, "realtime": 3}


def on_or_off(value: object) -> object:
    word = lower(value)
    return {"true": "on", "yes": "on", "false": "off", "no": "off"}.get(word, word) if isinstance(word, str) else word


def _quantization(value: str) -> str:
    name = value.strip().upper()
    name = f"{name}_M" if name in ("Q3_K", "Q4_K", "Q5_K") else name
    if name not in FILE_TYPES.values():
        raise ValueError(f"{value!r} is not a type of llama-quantize, such as Q4_K_M, Q8_0 or F16")
    return name


def _count_or(words: str) -> WrapValidator:
    def check(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(lower(value))
        except ValueError:
            raise ValueError(f"{value!r} is not a number of layers{words}") from None

    return WrapValidator(check)


def _priority(value: object) -> object:
    return {str(number): name for name, number in PRIORITIES.items()}.get(str(value), lower(value))


Seconds = Annotated[int, Field(ge=1, le=7 * 24 * 3600)]
Quantization = Annotated[str, AfterValidator(_quantization)]
Switch = Annotated[Literal["on", "off", "auto"], BeforeValidator(on_or_off, json_schema_input_type=str | bool)]
CacheType = Annotated[str, ANY_CASE, shaped(r"\w+", "is not a type such as f16 or q8_0")]
Device = Annotated[str, shaped(r"\w[\w:.\[\]-]*", "is not a device's name, such as CUDA0")]
Mask = Annotated[Scalar, ANY_CASE, shaped("(0x)?0*[1-9a-f][0-9a-f]*", "is not a mask in hex, such as 0xF0")]
_Priority = Literal["low", "normal", "medium", "high", "realtime"]
Priority = Annotated[_Priority, BeforeValidator(_priority, json_schema_input_type=str | int)]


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

LOOPBACK = "127.0.0.1"
WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
CLIENT_PORT = 8000
"""Where generated clients look for the server."""

Feature = Literal["parser", "streaming", "json_schema", "tools", "prompt_cache", "cancelling", "draft"]
Match = Literal["exact", "normalised", "contains", "json", "command"]


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _match(value: object) -> object:
    return "normalised" if lower(value) == "normalized" else lower(value)


Command = Annotated[tuple[Scalar, ...], BeforeValidator(_words, json_schema_input_type=list[str] | str)]


class HeldOut(Frozen):
    path: Text
    """A JSONL or CSV file: `messages`, or `question`, `answer` and optionally `context`."""
    expected: Share
    """The score that training reported, as 0.85 or 85%."""
    margin: Share = 0.05
    """How far below that the score may be."""
    match: Annotated[Match, BeforeValidator(_match)] = "normalised"
    command: Command = ()
    """For `match: command`. It gets a row and its reply as JSON on stdin, and exits 0 if right and 1 if wrong."""
    system_prompt: Text | None = None
    tokens: Count = 256
    """The most tokens for one reply."""


class ServerSettings(Frozen):
    command: Command = ()
    """llama-server's command line as it is deployed. It supplies the model and every setting."""
    host: Annotated[str, shaped(r"[\w.:][\w.:-]*", "is not a host name or an IP address")] = LOOPBACK
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """By default a free one, or 8000 with a client."""
    args: tuple[Scalar, ...] = ()
    """For llama-server alone, after run.args."""
    api_key_env: Name | None = None
    """The environment variable that holds the server's API key."""
    template: Text | None = None
    """A Jinja file with the template that the server must apply, where that is not the model's own."""
    held_out: HeldOut | None = None
    client: Command = ()
    """A command that takes `--conversation JSON` and prints the reply."""
    unchecked: Annotated[tuple[Annotated[Feature, ANY_CASE], ...], COMMAS] = ()
    """What your application does not use. Each is reported as not checked."""
    soak: SoakSettings | None = None
    """With this section, the server gets mixed traffic for some time."""

    def why_unchecked(self, check: str) -> str | None:
        return "server.unchecked names it" if check.removeprefix("server.") in self.unchecked else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


MAX_POINTS = 256
Phase = Literal["prefill", "decode", "server"]
_Values = Annotated[tuple[Scalar, ...], Field(min_length=1), COMMAS]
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
    sweep: Annotated[dict[Name, _Values], BeforeValidator(_dotted, json_schema_input_type=dict[str, Any])] = {}
    """Values for settings of `run`, or for `env.NAME`. Every combination is measured."""
    server: Load | None = None
    """With this section, llama-server is measured in place of llama-bench."""
    quants: Annotated[tuple[Quantization, ...], COMMAS] = ()
    text: Text | None = None
    """A file on which the quantizations' loss is measured."""
    references: tuple[Reference, ...] = ()

    def points(self) -> list[dict[str, str]]:
        return [dict(zip(self.sweep, values, strict=True)) for values in product(*self.sweep.values())]
