"""The `server` part of a record, and what the steps store for the `server.*` checks."""

from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat

from harness.backends import BackendName
from harness.schema.base import Frozen
from harness.schema.model import Answers, Role
from harness.schema.recipe import Expectations, Recipe
from harness.schema.results import Offload
from harness.schema.server_api import Vectors
from harness.schema.settings import Match
from harness.schema.soak import Soak

Message = dict[str, Any]


class Score(Frozen):
    filename: str
    sha256: str
    match: Match
    total: int
    answered: int
    """Rows that got a reply. The others count as wrong."""
    right: int
    score: float
    interval: tuple[float, float]
    """Wilson's, at 95%."""
    expected: float
    margin: float


class Client(Frozen):
    argv: tuple[str, ...]
    files: dict[str, str]
    """The SHA-256 of each file that the command names."""


class Server(Frozen):
    url: str
    argv: tuple[str, ...] | None = None
    """Null for a server that already ran."""
    pid: int | None = None
    """Of a server that was left running."""
    build_info: str | None = None
    model_path: str | None = None
    """This and build_info are what the server says of itself."""
    is_model_unverified: bool = False
    """The server's file could not be hashed, so the hash in `model` is only that of the file that was named."""
    adapters: dict[str, str | None] = {}
    """The SHA-256 of each LoRA adapter that the recipe names and the server applies. Null if it cannot be hashed."""
    offload: Offload = Offload(summary="the server's log was not read")
    client: Client | None = None
    held_out: Score | None = None
    acceptance: float | None = None
    """The share of drafted tokens that the server accepted."""
    soak: Soak | None = None


class ServerTarget(Frozen):
    """What `check-server` was asked to hold a server to."""

    recipe: Recipe | None
    """The settings that applied, if the record has no recipe."""
    expect: Expectations
    backend: BackendName | None
    commit: str | None
    placement: Literal["from log", "no log", "off"]
    needs_identity: bool = True
    is_own: bool = False
    """It is a model of a router that the harness has started."""


class FailedRequest(Frozen):
    """A request that got no usable answer, and the state of the server's process after it."""

    check: str
    """The check that the request was for."""
    error: str
    http_status: int | None
    timed_out: bool
    exit_status: int | None = None
    """Set if the server was started by the harness, and has ended."""
    flooded: bool = False
    """The server was stopped because it printed without end."""
    memory_bytes: int = 0
    log_format: Literal["text", "json", "foreign"] = "foreign"


class Health(Frozen):
    seconds: float
    is_binding: bool = False
    """The server is that of llama-cpp-python, which has few of llama-server's endpoints."""


class Props(BaseModel):
    """The part of /props that is used."""

    model_path: str
    build_info: str = ""
    bos_token: str = ""
    eos_token: str = ""
    modalities: dict[str, object] = {}
    chat_template: str = ""
    chat_template_caps: dict[str, object] = {}


class Meta(BaseModel):
    """The part of a model in /v1/models that is used."""

    n_vocab: int
    size: int


class Identity(Frozen):
    """What a server says of its model and build, and what is known of the file that it names."""

    model_path: str
    build_info: str
    meta: Meta | None
    """Null for the server of llama-cpp-python."""
    tensor_bytes: int | None
    """Of the model that the server should have."""
    sha256: str | None = None
    """Of the server's file. Null if that file cannot be read from this host."""
    changed_path: str | None = None
    """The server's file, if it has changed since the server started."""


class Slot(BaseModel, frozen=True):
    """The part of an entry of /slots that is used. It describes the request at work, or else the last one."""

    id: int = 0
    id_task: int | None = None
    n_prompt_tokens_processed: int | None = None
    """Older servers do not say."""
    n_ctx: int = 0
    is_processing: bool = False
    seed: int | None = None
    generated: int = 0
    """Newer servers set this to 0 when the request ends."""
    n_prompt_tokens: int = 0
    """With the generated ones."""


class Adapter(BaseModel):
    """An entry of /lora-adapters."""

    path: str
    scale: float


class Adapters(Frozen):
    loaded: tuple[Adapter, ...] | None
    """Null if the server has no /lora-adapters."""
    named: dict[str, str | None]
    """The SHA-256 of each adapter that the recipe names. Null if the server's file is not on this host."""
    scales: dict[str, float] = {}
    """The scale that the recipe gives each of them."""
    changed_path: str | None = None


class ServedExtra(Frozen):
    role: Role
    path: str
    """As the server was given it."""
    scale: float | None
    sha256: str | None
    """Null if the file cannot be read, or has changed since the server started."""


class ServedExtras(Frozen):
    """The projector, draft model and control vectors of a server that someone else started."""

    found: tuple[ServedExtra, ...] | None
    """By its process's arguments and variables. Null if those cannot be seen."""
    has_download: bool = False
    """With -hf, a projector or a draft model may have come with the model, and the arguments do not show it."""


class Served(Frozen):
    """A server's answers to a workload other than chat."""

    reply: str = ""
    answers: Answers = Answers()
    vectors: Vectors | None = None
    """For embeddings, from evidence format 6 on."""


class Prompt(Frozen):
    text: str
    ids: list[int]


class Sample(Frozen):
    """One conversation, as the template renders it and as the server does."""

    name: str
    own: tuple[Prompt, ...]
    """What the template makes of it, under each setting of date and thinking."""
    served: Prompt
    counted: int | None = None
    """The number of the prompt's tokens, from a server that does not show the prompt. `served` is then empty."""

    def matches(self) -> bool:
        if self.counted is not None:
            return any(len(each.ids) == self.counted for each in self.own)
        return any(each.ids == self.served.ids for each in self.own)


class TemplateComparison(Frozen):
    whose: str | None
    """Where the template is from, as "the model's". Null if there is none."""
    samples: tuple[Sample, ...] = ()
    error: str | None = None
    """Why Jinja could not render the template."""


class ClientRun(Frozen):
    client: Client
    reply: str = ""
    error: str | None = None
    is_counted: bool
    """/metrics counts generated tokens exactly, so a reply that the server did not generate is an error."""
    server_was_idle: bool = False


class ScoredSet(Frozen):
    """The held-out set whose replies are in answers.jsonl."""

    filename: str
    sha256: str
    total: int


class Choice(Frozen):
    token: int
    likely: dict[int, float]
    """The probabilities of the likeliest tokens in its place."""


class Continuation(Frozen):
    """What a server generated after a prompt, at temperature 0."""

    text: str
    choices: tuple[Choice, ...]
    cached: int
    """The prompt's tokens that the server did not compute again."""


class Repeated(Frozen):
    known: tuple[Continuation, ...]
    """The answer to each prompt, alone and without the prompt cache."""
    rounds: tuple[tuple[Continuation, ...], ...]
    """The answers to the same prompts under the conditions that are checked."""


class Challenge(Frozen):
    """The timings that the server reported for one small request. It logs the same figures."""

    prompt_ms: FiniteFloat
    prompt_n: int
    predicted_ms: FiniteFloat
    predicted_n: int


class Inputs(Frozen):
    """The lengths of two inputs for a server that generates nothing. It logs those, and no timings."""

    tokens: tuple[int, int]


class ListeningProcess(Frozen):
    """The llama-server of this host that receives the requests."""

    pid: int
    address: str
    """The address that it has bound, which may be a wildcard."""
    port: int
    started: float
    """In seconds since 1970."""
    has_log_open: bool = False
    """This proves nothing alone: a quiet server holds the file too, after another server's load."""
    other_log: str | None = None
    """The file that its standard error goes to, if it does not have the log open."""
    gpu_layers: int | None = None
    """The most layers that its arguments allow on devices. Null if they set no limit."""
    is_cpu_only: bool = False
    """Its arguments switch the devices off, or it has loaded ggml's libraries and none for a device."""


class LogTie(Frozen):
    """The evidence that ties a log to a running server."""

    challenge: Challenge | Inputs | None = None
    is_binding: bool = False
    """The server is llama-cpp-python's. It reports no timings, so any new timing line stands for the challenge."""
    challenge_error: str | None = None
    """Why there is no challenge."""
    challenge_was_logged: bool = False
    """The figures appeared in the part of the log that was written after the request was sent."""
    listeners: int = 0
    """How many processes of this host, of any program, can receive a request at the server's address."""
    listener: ListeningProcess | None = None
    """Null for a server on another host, behind a proxy or a tunnel, or of another user."""
    listener_changed: bool = False
    """Other processes listened after the challenge than before it."""
    servers_writing: int = 0
    """How many listening llama-servers of this host have the log open for writing."""
    is_appended: bool | None = None
    """Whether every process that writes the log has opened it with O_APPEND. Null if that cannot be seen."""
