"""The `watch` part of a record, and what the command observes for it."""

from typing import Literal

from harness.schema.base import Frozen
from harness.schema.model import ModelIdentity
from harness.schema.observation import DriverReading
from harness.schema.offload import Offload
from harness.schema.recipe import Expectations

StoppedBy = Literal["user", "enforce"]


class WatchedModel(Frozen):
    """A model, a draft model or a projector. Loads of one file with the same placement are listed once."""

    path: str
    """Empty for a model that was not read from a named file."""
    identity: ModelIdentity | None
    """Null if the file could not be hashed as it was loaded."""
    offload: Offload
    computed: bool
    """False for a model that was only loaded, such as a projector that got no image."""


class Watch(Frozen):
    argv: tuple[str, ...]
    env: dict[str, str]
    """The variables that steer llama.cpp, the drivers and the loader."""
    expect: Expectations = Expectations()
    backend: str | None = None
    status: int | None = None
    """The program's exit status, or minus the signal that ended it."""
    stopped_by: StoppedBy | None = None
    models: tuple[WatchedModel, ...] = ()
    libraries: dict[str, str] = {}
    """The SHA-256 of each executable that loaded a model, and of its llama.cpp libraries, by path."""


class ExaminedLoad(Frozen):
    """What was observed of the process that loaded a model, and of the model's files."""

    identity: ModelIdentity | None = None
    error: str | None = None
    """Why there is no identity."""
    loaded: dict[str, str] | None = None
    unloaded_backends: tuple[str, ...] = ()
    """The backends' libraries that lie beside the loaded ones, and are not in the process."""
    driver: DriverReading | None = None


class WatchObservation(Frozen):
    """watch.observed.json, which belongs to watch.trace.jsonl."""

    command: str
    """The name of the program."""
    expect: Expectations
    backend: str | None
    status: int
    crash: int | None = None
    """The signal with which any of its processes that had loaded a model crashed."""
    lost: str | None = None
    """What became of a process that had loaded a model, if it may have ended before its work did."""
    stopped_by: StoppedBy | None
    gap: str | None
    """Why the trace may lack something that the program did."""
    loads: dict[str, ExaminedLoad]
    """By the trace's id of the load."""
