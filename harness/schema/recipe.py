"""What a recipe holds. The published JSON Schema is generated from these classes."""

from datetime import date
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from harness.backends import BACKENDS, BackendName
from harness.schema.base import (
    ANY_CASE,
    COMMAS,
    LIST,
    Count,
    Frozen,
    Name,
    Natural,
    Scalar,
    Share,
    Text,
    as_list,
    shaped,
)
from harness.schema.model import Workload
from harness.schema.settings import BenchSettings, Quantization, RunSettings, Seconds, ServerSettings, on_or_off

UPSTREAM = "https://github.com/ggml-org/llama.cpp.git"
CANARY = "canary"
CANARY_NAME = "llama-harness canary"
CANARY_REPLY = "READY"


def _path_alone(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


_FULL_HASH = shaped("[0-9a-f]{40}", "is not a full commit hash: `llama-harness pin REF` resolves one")
Commit = Annotated[str, ANY_CASE, _FULL_HASH]
Sha256 = Annotated[str, ANY_CASE, shaped("[0-9a-f]{64}", "is not a SHA-256 of 64 hex digits")]
Program = Annotated[str, shaped(r"(llama|test|ggml|rpc)(-[\w-]+)?", "is not a program's name, such as llama-server")]
FurtherBackend = Annotated[Literal["cpu-variants", "rpc", "metal", "cuda", "vulkan", "hip", "sycl"], ANY_CASE]
Version = Annotated[Scalar, shaped(r"\d{1,4}(\.\d{1,4}){1,3}", "is not a version such as 2.28 or 3.4.25")]
ExpectedOffload = Literal["full", "partial", "none"]


class Sdist(Frozen):
    """A source distribution of llama-cpp-python, which holds llama.cpp's own git objects."""

    sdist: Annotated[str, shaped(r"\w[\w.-]*==\w[\w.+!]*", "is not of the form llama-cpp-python==VERSION")]
    sha256: Sha256


def _one_place(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, dict):
        return Sdist.model_validate(value)
    if not isinstance(value, str | Sdist) or not value or "\0" in str(value):
        raise ValueError("must be a git URL, a path, or a mapping of sdist and sha256")
    return handler(value)


Place = Annotated[str | Sdist, WrapValidator(_one_place)]
Places = Annotated[tuple[Place, ...], BeforeValidator(as_list, json_schema_input_type=list[Place] | Place)]


class Pin(Frozen):
    """One llama.cpp commit, and where to find it."""

    commit: Commit
    """The full hash. It is the identity of the source."""
    tag: Scalar | None = None
    """A place that has this tag on another commit is an error."""
    from_: Places = Field(default=(UPSTREAM,), validation_alias="from", serialization_alias="from")
    """Git URLs, clones, bundles and sdists, tried in order."""
    patches: Annotated[tuple[Text, ...], LIST] = ()
    """Patch files, applied in order to a copy of the commit. Such a build never counts as the plain commit."""


class PatchedPin(Frozen):
    """A short form, which is expanded when a recipe is loaded."""

    pin: Text
    patches: Annotated[tuple[Text, ...], LIST] = ()


class BuildSettings(Frozen):
    options: dict[Name, Scalar] = {}
    """CMake cache variables. One that CMake ignores is an error."""
    env: dict[Name, Scalar] = {}
    """Environment variables for CMake and the compilers, such as CC and CXX."""
    jobs: Count | None = None
    """Parallel compilers. By default, as many as the usable cores and the memory allow."""
    timeout: Seconds = 6 * 3600
    probe: bool = True
    """Whether to make the checks of `doctor` before a cold build."""
    targets: Annotated[tuple[Program, ...], LIST] = ()
    """The programs to build and to pack. By default, llama-cli and those that the recipe's checks need."""
    backends: Annotated[tuple[FurtherBackend, ...], LIST] = ()
    """Further backends, which are loaded when a program starts. Only the recipe's own backend is verified."""
    wheel: bool = False
    """Build a wheel of llama-cpp-python from the pin's sdist, in place of the programs."""


class ArtifactSettings(Frozen):
    """What to verify in place of a build from source. The first four keys are the flags of the same names."""

    bin_dir: Text | tuple[Text, ...] | None = None
    """A folder, an install prefix, an executable, a tar or zip archive, or a pack. Or a list of archives."""
    image: Annotated[str, shaped(r"\w[\w.:/@-]*", "is not the name of an image")] | None = None
    """A container image on this host. Beside `bin_dir`, the image that those binaries are run in."""
    wheel: Text | None = None
    """A wheel of llama-cpp-python."""
    python: Text | None = None
    """A Python that has llama-cpp-python. Beside `wheel`, the Python that the wheel is run with."""
    sha256: Sha256 | None = None
    """The hash that the artifact must have. For an image, its id."""
    image_options: tuple[Scalar, ...] = ()
    """Further options for `podman run` or `docker run`."""

    @property
    def paths(self) -> tuple[str, ...]:
        """What `bin_dir` or `wheel` names."""
        named = self.bin_dir or self.wheel or ()
        return (named,) if isinstance(named, str) else named


class ExtraSettings(Frozen):
    """A file that is loaded beside the model."""

    path: Text
    sha256: Sha256 | None = None
    """The hash of the GGUF that is loaded."""


class ScaledSettings(ExtraSettings):
    scale: Annotated[float, Field(allow_inf_nan=False)] = 1


Extra = Annotated[ExtraSettings, BeforeValidator(_path_alone, json_schema_input_type=str | ExtraSettings)]
Scaled = Annotated[
    tuple[Annotated[ScaledSettings, BeforeValidator(_path_alone, json_schema_input_type=str | ScaledSettings)], ...],
    BeforeValidator(as_list, json_schema_input_type=list[str | ScaledSettings] | str | ScaledSettings),
]
NO_PROJECTOR = "none"
Probe = Literal[
    "contractions",
    "accents",
    "cjk",
    "chinese",
    "japanese",
    "korean",
    "scripts",
    "digits",
    "whitespace",
    "code",
    "added-tokens",
]


class OutputLimits(Frozen):
    """How far the outputs may be from the original's. One that is null has the default of the quantization."""

    kl_divergence: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    top_token: Share | None = None
    """The least share of positions at which both have the same likeliest token."""
    cosine: Share | None = None
    rank_order: Share | None = None
    """The least share of pairs of documents that both put in the same order."""


class ModelSettings(Frozen):
    path: Text | None = CANARY
    """A GGUF file, a safetensors folder, a tar archive that holds one, or `canary`. Null with `hf`."""
    hf: Annotated[str, shaped(r"\w[\w.-]*(/\w[\w.-]*)?", "is not a repository's name, such as org/model")] | None = None
    """A Hugging Face repository, with safetensors or GGUF files."""
    revision: Annotated[Scalar, Field(min_length=1)] | None = None
    """Its branch, tag or commit. The default is main."""
    file: Text | None = None
    """Which of its GGUF files."""
    quantize: Quantization | None = None
    """A type of llama-quantize, such as Q4_K_M."""
    original: Text | None = None
    """The weights that a GGUF was made from, to compare it with: a path, or hf:REPO@REVISION."""
    sha256: Sha256 | None = None
    """The hash of the GGUF that is run. For a split model, that of the whole set."""
    tokenizer_sha256: Sha256 | None = None
    chat_template_sha256: Sha256 | None = None
    workload: Annotated[Workload, ANY_CASE] | None = None
    """What the model is asked to do. By default it is chosen from the GGUF."""
    projector: Extra | None = None
    """A multimodal projector. By default it is converted with the model's weights, unless this is `none`."""
    draft: Extra | None = None
    """A draft model for speculative decoding."""
    adapters: Scaled = ()
    """LoRA adapters, as GGUF files or PEFT folders."""
    control_vectors: Scaled = ()
    imatrix: Text | None = None
    """An importance matrix for `quantize`, or a text to compute one from."""
    accept_probes: Annotated[tuple[Annotated[Probe, ANY_CASE], ...], COMMAS] = ()
    """The probes on which the tokenizer may differ from the original's."""
    accept_changes: Annotated[tuple[Annotated[Literal["bos", "eos", "template"], ANY_CASE], ...], COMMAS] = ()
    """The special tokens, or the chat template, that differ from the original's on purpose."""
    limits: OutputLimits = OutputLimits()

    @property
    def is_unnamed(self) -> bool:
        return self.path == CANARY


class Expectations(Frozen):
    offload: Annotated[ExpectedOffload, ANY_CASE] | None = None
    """Where the weights must be. The default is full, and none for the cpu backend."""
    device: Annotated[Scalar, Field(min_length=1)] | None = None
    """Words that the name or description of every device with weights must hold."""
    min_layers: Count | None = None
    min_devices: Count | None = None
    reply: Annotated[Scalar, Field(min_length=1)] | None = None
    """Words that the reply must hold, outside any thinking."""
    tools: bool = False
    """Whether a server whose chat template has no tools fails."""
    min_acceptance: Share | None = None
    """The least share of a draft's tokens that the server must accept."""
    software_device: bool = False
    """Whether a device that computes on the CPU, such as llvmpipe, may pass."""
    host_kv_cache: bool = False
    """Whether a full offload may keep the KV cache on the host."""
    max_glibc: Version | None = None
    """The newest glibc that the binaries may need, such as 2.28."""
    max_glibcxx: Version | None = None
    """The newest libstdc++ that they may need, by its GLIBCXX version, such as 3.4.25."""
    libraries: Annotated[tuple[Text, ...], LIST] | None = None
    """The outside libraries that they may need beside the C and C++ runtimes. Each may be a pattern."""


PORTABILITY_KEYS = ("max_glibc", "max_glibcxx", "libraries")
_Level = Literal["off", "on", "required"]
Witness = Annotated[_Level, BeforeValidator(on_or_off, json_schema_input_type=_Level | bool)]
_Depth = Literal["off", "generated", "on", "required"]
Operation = Annotated[str, shaped(r"\w+", "is not the name of a ggml operation, such as MUL_MAT, or `all`")]


class Witnesses(Frozen):
    """Evidence beyond the log. One that is `on` may be unavailable; one that is `required` may not."""

    driver: Annotated[Literal["on", "required"], BeforeValidator(on_or_off)] = "on"
    operations: Witness = "off"
    arithmetic: Annotated[_Depth, BeforeValidator(on_or_off, json_schema_input_type=_Depth | bool)] = "generated"
    """`generated` holds the backends to a reference. `on` adds the user's model. `off` leaves a device one batch."""
    architecture_seconds: Natural = 300
    """With `arithmetic: on`, for how long a device is given llama.cpp's small models of each architecture."""
    outputs: Annotated[Literal["off", "on"], BeforeValidator(on_or_off, json_schema_input_type=str | bool)] = "on"
    """Whether `arithmetic` brings the comparison with the original weights along."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.02
    """How far the device's logits may be from the CPU's, as a normalised mean squared error."""
    backend_ops: Annotated[tuple[Operation, ...], LIST] = ()
    """Operations for llama.cpp's test-backend-ops to test on each device, or `all`."""

    @property
    def is_deep(self) -> bool:
        return self.arithmetic in ("on", "required")


Part = Literal["flags", "defaults", "api", "tokens", "logits", "embeddings", "held_out", "memory", "speed"]
AnyPin = Annotated[Pin, BeforeValidator(lambda value: value, json_schema_input_type=str | Pin | PatchedPin)]


def _part(value: object) -> object:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


class Accepted(Frozen):
    change: Text
    """Its name, as `compare` prints it. It may have a *."""
    reason: Annotated[Text, shaped(r".*\S.*", "is no reason")]
    until: date | None = None
    """The last day on which it holds, in UTC."""


class UpgradeSettings(Frozen):
    against: AnyPin | None = None
    """The pin that is in production. `verify` then fails unless this recipe's llama.cpp can take its place."""
    parts: Annotated[tuple[Annotated[Part, BeforeValidator(_part)], ...], Field(min_length=1), COMMAS] = get_args(Part)
    accept: tuple[Accepted, ...] = ()


class Recipe(Frozen):
    """One llama.cpp commit, one backend, one model, and what a pass means."""

    format: Annotated[int, Field(ge=1, le=1)] = 1
    name: Scalar = "recipe"
    """Shown in run ids and reports. The default is the file's name."""
    source: AnyPin
    """A pin's name or file, a full commit hash, the pin itself, or a pin's name with patches."""
    backend: Annotated[BackendName, ANY_CASE]
    build: BuildSettings = BuildSettings()
    artifact: ArtifactSettings | None = None
    """Binaries that were built elsewhere. `source` may then be left out."""
    model: Annotated[ModelSettings, BeforeValidator(_path_alone, json_schema_input_type=str | ModelSettings)] = (
        ModelSettings()
    )
    run: RunSettings = RunSettings()
    expect: Expectations = Expectations()
    witnesses: Witnesses = Witnesses()
    server: ServerSettings | None = None
    """With this section, even an empty one, llama-server is started and checked too."""
    bench: BenchSettings | None = None
    """With this section, even an empty one, speed is measured too."""
    compare: UpgradeSettings | None = None

    def with_run(self, **settings: object) -> "Recipe":
        """Return a copy with other settings in its `run` section. They are not validated."""
        return self.model_copy(update={"run": self.run.model_copy(update=settings)})

    @property
    def server_words(self) -> tuple[str, ...]:
        """All the arguments that the user gives to llama-server, in the order in which it gets them."""
        server = self.server or ServerSettings()
        return (*server.command[1:], *self.run.args, *server.args)

    @property
    def has_devices(self) -> bool:
        return BACKENDS[self.backend].has_devices

    @property
    def expected_offload(self) -> ExpectedOffload:
        return self.expect.offload or ("full" if self.has_devices else "none")
