"""The parts of a record about a command line as it is deployed, and about a router's models."""

from harness.schema.base import Frozen
from harness.schema.results import Failure, Placement, Verdict


class Deployment(Frozen):
    """How the server that was checked differs from `server.command`."""

    address: str
    """Where the line itself would listen."""
    added: tuple[str, ...]
    left_out: tuple[str, ...]
    """Each of these is a flag with its values."""


class OtherRun(Frozen):
    """The outcome of a run that this one started."""

    record: str
    """The id of its record, which lies beside this one."""
    seal: str | None
    verdict: Verdict
    failure: Failure | None
    doubt: str | None
    not_checked: tuple[str, ...] = ()


class RoutedModel(OtherRun):
    name: str
    sha256: str | None
    placement: Placement


class Router(Frozen):
    url: str
    chosen: tuple[str, ...]
    """The names of the models to check."""
    passed_over: dict[str, str] = {}
    """The router's other models, each with the reason."""
    models: tuple[RoutedModel, ...] = ()
