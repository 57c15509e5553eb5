"""Leave a long stream at its first chunk, and watch its slot."""

import secrets
import time
from contextlib import suppress

from harness.features.server.checks.cancelling import was_stopped
from harness.features.server.session import Session
from harness.programs.endpoint import Endpoint
from harness.schema.server import Slot
from harness.schema.server_api import Departure, Departures

_PATH = "/v1/completions"
_REQUEST = {"prompt": "Once", "temperature": 0, "ignore_eos": True}
_TRIES = 3
_SHORT_TOKENS, _LEAST_TOKENS, _MOST_TOKENS = 4, 48, 2048
_STREAM_SECONDS = 6
"""How long the stream would last. A server that does not stop loses no more than this."""
_STUCK_SECONDS, _POLL_SECONDS = 20, 0.02


class _Left(Exception):
    pass


def leave_streams(session: Session) -> Departures:
    endpoint, tries = session.endpoint, []
    short = {**_REQUEST, "max_tokens": _SHORT_TOKENS}
    started = time.monotonic()
    answer = endpoint.field(dict[str, object], _PATH, short)
    tokens = _tokens_to_ask(answer.get("timings"), time.monotonic() - started)
    if slots := endpoint.slots():
        # The end of the context must not be what stops the stream.
        tokens = min(tokens, max(slots[0].n_ctx // 2, _LEAST_TOKENS))
        for _ in range(_TRIES):
            tries.append(seen := _watch(endpoint, _leave(endpoint, tokens), tokens))
            if was_stopped(seen) or not seen.is_freed:
                break
    else:
        _leave(endpoint, _LEAST_TOKENS)
    if all(each.is_freed for each in tries):
        endpoint.field(str, _PATH, short, ["choices", 0, "text"])
    return Departures(tries=tuple(tries))


def _tokens_to_ask(timings: object, seconds: float) -> int:
    speed = timings.get("predicted_per_second") if isinstance(timings, dict) else None
    speed = speed if isinstance(speed, int | float) and speed > 0 else _SHORT_TOKENS / seconds
    return int(min(max(speed * _STREAM_SECONDS, _LEAST_TOKENS), _MOST_TOKENS))


def _leave(endpoint: Endpoint, tokens: int) -> int:
    """Return the request's seed, which tells its slot from those of other callers."""

    def leave(piece: bytes) -> None:
        if b"data:" in piece:
            raise _Left

    seed = secrets.randbelow(1 << 30)
    with suppress(_Left):
        endpoint.text(_PATH, {**_REQUEST, "max_tokens": tokens, "seed": seed, "stream": True}, on_piece=leave)
    return seed


def _watch(endpoint: Endpoint, seed: int, asked: int) -> Departure:
    counts: list[int] = []
    started = moved = time.monotonic()
    while (slot := _slot_with(endpoint, seed)) and slot.is_processing:
        if slot.generated not in counts and slot.generated <= asked:
            moved = time.monotonic()
        elif time.monotonic() - moved > min(_STUCK_SECONDS, endpoint.timeout):
            break
        counts.append(slot.generated)
        time.sleep(_POLL_SECONDS)
    return Departure(
        asked=asked,
        first_seen=counts[0] if counts else None,
        last_seen=max([0, *counts, *((slot.generated, slot.n_prompt_tokens) if slot else ())]) or None,
        is_freed=not (slot and slot.is_processing),
        seconds=round(time.monotonic() - started, 3),
    )


def _slot_with(endpoint: Endpoint, seed: int) -> Slot | None:
    return next((each for each in endpoint.slots() or () if each.seed == seed), None)
