"""What was observed to show that a log belongs to the server that answers."""

from pydantic import FiniteFloat

from harness.schema.base import Frozen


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
