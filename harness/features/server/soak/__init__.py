"""A soak: rounds of mixed traffic, with a look at the server after each."""

from harness.features.server.checks.soak import NAME
from harness.features.server.session import Requests, Session
from harness.features.server.soak.rounds import soak
from harness.programs.endpoint import BindingEndpoint


def soak_requests(session: Session) -> Requests:
    settings = session.recipe.server and session.recipe.server.soak
    if settings and not isinstance(session.endpoint, BindingEndpoint):
        yield NAME, lambda: soak(session, settings)
