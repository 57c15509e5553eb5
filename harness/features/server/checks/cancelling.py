"""`server.cancelling`: whether a client that leaves frees its slot."""

from collections.abc import Iterator

from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, failed, passed, unavailable
from harness.schema.server_api import Departure, Departures

NAME = "server.cancelling"

_MANY_TOKENS, _LONG_SECONDS = 400, 2
_HINT = "Suspect a proxy that keeps its connection to the server open, then try another commit."
# If it was not, a failed request is stored in place of this evidence.
_ANSWERED = "the request after a cancelled one was answered"


def was_stopped(seen: Departure) -> bool:
    return seen.is_freed and seen.last_seen is not None and 4 * seen.last_seen < 3 * seen.asked


def _ran_on(seen: Departure) -> bool:
    """A stream that was nearly over when its client left shows nothing: a busy host takes a moment to notice."""
    if seen.first_seen is None or was_stopped(seen):
        return False
    rest = seen.asked - seen.first_seen
    return 2 * rest > seen.asked and (rest >= _MANY_TOKENS or seen.seconds >= _LONG_SECONDS)


def check_cancelling(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(NAME, Departures)) is None:
        return
    if not seen.tries:
        yield unavailable(NAME, f"{_ANSWERED}, but without /slots nothing shows that its slot was freed")
    elif not (last := seen.tries[-1]).is_freed:
        yield failed(NAME, "timeout", "a slot stays busy and generates nothing, after its client has left", _HINT)
    elif was_stopped(last):
        yield passed(
            NAME, f"a client left, its slot was freed long before {last.asked} tokens, and the next was answered"
        )
    elif sum(map(_ran_on, seen.tries)) > 1:
        yield failed(
            NAME, "output", f"the server goes on to generate {last.asked} tokens for a client that has left", _HINT
        )
    else:
        yield unavailable(
            NAME, f"{_ANSWERED}, but the stream was over before it could be left, as when a proxy buffers"
        )
