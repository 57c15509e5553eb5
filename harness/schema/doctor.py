"""What `doctor` reports."""

from typing import Literal

from pydantic import Field

from harness.backends import BackendName
from harness.schema.base import Frozen
from harness.schema.host import Host
from harness.schema.results import Reason


class Finding(Frozen):
    """One thing that building or running needs."""

    name: str
    needed_to: Literal["build", "run"]
    status: Literal["ok", "missing", "unknown"]
    detail: str = ""
    hint: str = ""
    reason: Reason | None = Field(default=None, exclude=True)
    """Set for the causes that a build acts on. It is not printed."""


class Readiness(Frozen):
    recipe: str
    backend: BackendName
    can_build: bool
    can_run: bool | None
    """Null if that cannot be told without the build tools."""
    findings: tuple[Finding, ...]


class Diagnosis(Frozen):
    host: Host
    recipes: tuple[Readiness, ...]
