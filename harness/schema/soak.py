"""A soak: its settings, and what it measured."""

from harness.schema.base import Frozen


class SoakSettings(Frozen):
    duration: str


class Soak(Frozen):
    """The `server.soak` part of a record."""
