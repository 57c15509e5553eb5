"""The `server` part of a record."""

from typing import Any

from harness.schema.base import Frozen
from harness.schema.offload import Offload
from harness.schema.server_settings import Match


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


Message = dict[str, Any]
