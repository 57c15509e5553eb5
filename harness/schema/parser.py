"""What the steps store for `server.parser`."""

from harness.schema.base import Frozen


class Turn(Frozen):
    """An assistant's message, in the parts that a client gets."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[dict[str, str], ...] = ()


class Recital(Frozen):
    """One request to the generated model."""

    name: str
    is_streamed: bool
    said: str
    """What the template renders for `meant`."""
    meant: Turn
    cue: str = ""
    """The end of the prompt, without its spaces."""
    parsed: Turn | None = None
    error: str | None = None
    """Why nothing was parsed."""


class Recitals(Frozen):
    recitals: tuple[Recital, ...] = ()
    reasoning_format: str = "auto"
    why_none: str | None = None
    """Why this template or these settings leave nothing to try."""
    error: str | None = None
    """Why the generated model could not be asked."""
