"""What `clean` prints."""

from datetime import datetime
from typing import Literal

from harness.schema.base import Frozen

Kind = Literal["build", "source", "derived", "history", "pack"]


class Entry(Frozen):
    name: str
    kind: Kind
    path: str
    bytes: int
    modified: datetime
    model: str | None = None
    """The repository or file that a derived entry holds."""
    state: Literal["kept", "removed", "in use"] = "kept"
    set_aside: tuple[str, ...] = ()
    """Where the models and edited sources of a removed folder are now."""
