"""Whether a log's last load is the load of the server that answers."""

import ipaddress
from collections.abc import Iterable
from itertools import pairwise

from harness.parsers.log_facts import Address, LogFacts, ServerFacts, Timing
from harness.schema.results import Offload
from harness.schema.server import Challenge, Inputs, ListeningProcess, LogTie

_RESTART = "restart the server with -lv 4 and a new log file of its own"
_GIVE_LIVE_LOG = "give --log the file that this server is writing at -lv 4"
_OF_THE_BINDING = (
    "nothing ties the log to this server of llama-cpp-python; on the server's host, give --log the file that its "
    "stderr goes to, and leave --verbose on"
)
_ROUNDING_MS = 0.00501
"""The log prints two decimals."""


def why_untied(facts: LogFacts, tie: LogTie) -> str | None:
    """Return why the log does not count for the server, with what to do, or `None` if it counts.

    `facts` must come from the log as it was after the challenge, read as a foreign log.
    """
    server = facts.server
    return (
        _why_process_is_unclear(tie)
        or _why_load_is_over(server)
        or _why_address_differs(server.addresses, tie.listener)
        or _why_challenge_is_missing(server, tie)
        or _why_log_is_shared(server, tie)
        or _why_log_is_a_copy(tie.listener)
    )


def why_impossible(offload: Offload, listener: ListeningProcess | None) -> str | None:
    """Return why the process that answers cannot have the placement that the log shows, or `None` if it can."""
    if listener is None or offload.placement not in ("full", "partial"):
        return None
    if listener.is_cpu_only:
        return f"the log shows weights on a device, but the server that answers can use only the CPU; {_RESTART}"
    claimed = offload.layers.claimed if offload.layers else None
    if claimed is not None and listener.gpu_layers is not None and claimed > listener.gpu_layers:
        return f"the log shows {claimed} layers on devices, but the server has -ngl {listener.gpu_layers}; {_RESTART}"
    return None


def shows_challenge(timings: Iterable[Timing], challenge: Challenge | Inputs) -> bool:
    """Whether two successive timing lines have the challenge's figures."""
    if isinstance(challenge, Inputs):
        one, other = (Timing("input", 0, tokens) for tokens in challenge.tokens)
    else:
        one = Timing("prompt", challenge.prompt_ms, challenge.prompt_n)
        other = Timing("eval", challenge.predicted_ms, challenge.predicted_n)
    return any(_is_same(first, one) and _is_same(second, other) for first, second in pairwise(timings))


def _is_same(logged: Timing, reported: Timing) -> bool:
    same_work = (logged.phase, logged.tokens) == (reported.phase, reported.tokens)
    return same_work and abs(logged.ms - reported.ms) <= _ROUNDING_MS


def _why_process_is_unclear(tie: LogTie) -> str | None:
    if tie.listeners > 1:
        return (
            f"{tie.listeners} processes listen at the server's address, and any of them may answer; "
            "give each server its own port"
        )
    if tie.listener_changed:
        return "the server stopped or was replaced during the check; run the check again"
    return None


def _why_load_is_over(server: ServerFacts) -> str | None:
    if server.shutdown:
        return f"the log shows a shutdown on line {server.shutdown.number}, after its last load; {_GIVE_LIVE_LOG}"
    if server.other_server:
        return f"the log shows another server on line {server.other_server.number}, after its last load; {_RESTART}"
    return None


def _why_address_differs(logged: tuple[Address, ...], listener: ListeningProcess | None) -> str | None:
    """Only a process of this host is compared. A port mapping or a proxy gives any other server a second address."""
    if listener is None or any(_may_be_bound_by(each, listener) for each in logged):
        return None
    if not logged:
        return f"the log does not show the server listening after its last load; {_GIVE_LIVE_LOG}"
    on_port = [each for each in logged if each.port == listener.port]
    if on_port:
        return f"the log shows address {on_port[0].host}, not {listener.address}; {_GIVE_LIVE_LOG}"
    return f"the log shows port {logged[0].port}, not {listener.port}; {_GIVE_LIVE_LOG}"


def _may_be_bound_by(logged: Address, listener: ListeningProcess) -> bool:
    try:
        is_same_host = ipaddress.ip_address(logged.host) == ipaddress.ip_address(listener.address)
    except ValueError:  # a name, which may stand for any address
        is_same_host = True
    return is_same_host and logged.port == listener.port


def _why_challenge_is_missing(server: ServerFacts, tie: LogTie) -> str | None:
    if tie.is_binding:
        is_its_own = tie.listener and tie.listener.has_log_open and tie.challenge_was_logged and server.timings
        return None if is_its_own else _OF_THE_BINDING
    if tie.challenge is None:
        return (
            f"the server gave no timings to look for in the log ({tie.challenge_error}); "
            "let POST /completion or /embeddings reach it, or pass --no-placement"
        )
    if not tie.challenge_was_logged:
        if tie.listener and tie.listener.has_log_open:
            return f"the server has the log open, but did not log the timings of a test request; {_RESTART}"
        return f"a test request did not appear in the log, so it may be a copy or another server's; {_GIVE_LIVE_LOG}"
    if not shows_challenge(server.timings, tie.challenge):
        return f"the log does not show the test request after a finished load; {_RESTART}"
    return None


def _why_log_is_shared(server: ServerFacts, tie: LogTie) -> str | None:
    if tie.servers_writing > 1:
        return f"{tie.servers_writing} servers write to the log; {_RESTART}"
    if line := server.earlier.running or server.earlier.unclear:
        return (
            f"the log shows another server from line {line.number}, with a different load and no clear shutdown, "
            f"so either may be the one that answers; {_RESTART}"
        )
    # Without O_APPEND each writer has its own position, so the order of the lines is not their order in time.
    if (line := server.earlier.shut_down) and not tie.is_appended:
        return (
            f"the log shows another server from line {line.number}, with a different load, "
            f"and the file is not known to be opened for appending; {_RESTART}"
        )
    return None


def _why_log_is_a_copy(listener: ListeningProcess | None) -> str | None:
    """A program that follows the server's file, such as `tail -f`, may have added its lines to another load."""
    if listener and listener.other_log:
        return f"the server writes to {listener.other_log}, so this log is a copy; {_GIVE_LIVE_LOG}"
    return None
