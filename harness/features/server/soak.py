"""The soak's traffic."""

from harness.features.server.session import Requests, Session


def soak_requests(session: Session) -> Requests:
    return ()
