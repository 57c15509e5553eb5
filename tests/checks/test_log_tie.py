"""Whether a log counts for a running server. Every line is written; none was captured."""

import pytest

from harness.features.server.checks.log_tie import why_impossible, why_untied
from harness.schema.results import Layers, Offload
from harness.schema.server import Challenge, ListeningProcess, LogTie
from tests.support.logs import WRAPPINGS, facts_of
from tests.support.server_logs import (
    BANNER,
    CPU,
    GPU,
    LOADED,
    LOADING,
    SHUTDOWN,
    SLEEP,
    WAKE,
    listening,
    reloaded,
    request,
    started,
)

LISTENER = ListeningProcess(pid=7, address="127.0.0.1", port=9931, started=1, has_log_open=True)
LOCAL = LogTie(
    challenge=Challenge(prompt_ms=3.749, prompt_n=10, predicted_ms=4.784, predicted_n=2),
    challenge_was_logged=True,
    listeners=1,
    listener=LISTENER,
    servers_writing=1,
    is_appended=True,
)
REMOTE = LogTie(challenge=LOCAL.challenge, challenge_was_logged=True)
ONE, ANSWER = started(GPU), request()


def why(log, tie=LOCAL, **changes):
    return why_untied(facts_of(log), tie.model_copy(update=changes))


@pytest.mark.parametrize(
    "log",
    [
        pytest.param(ONE + ANSWER, id="one server"),
        pytest.param(ONE + request(1) + ANSWER + request(2) * 500, id="a busy server"),
        pytest.param(ONE + ANSWER + SLEEP, id="asleep again"),
        pytest.param(started(CPU) + reloaded(GPU) + ANSWER, id="a reload"),
        pytest.param(started(CPU) + SHUTDOWN + ONE + ANSWER, id="a restart"),
        pytest.param(started("") + SHUTDOWN + ONE + ANSWER, id="a restart at another level"),
        pytest.param(request(1) + SHUTDOWN + ONE + ANSWER, id="a restart after rotation"),
        pytest.param(BANNER + LOADING + SHUTDOWN + ONE + ANSWER, id="a restart after a failed load"),
        pytest.param(BANNER + SHUTDOWN + ONE + ANSWER, id="a restart after a port in use"),
        pytest.param(ONE + request(1) + ONE + ANSWER, id="the same load after a kill"),
        pytest.param(started(GPU, "[::1]:9931") + listening() + ANSWER, id="two hosts"),
        pytest.param(started(GPU, "localhost:9931") + ANSWER, id="a host's name"),
    ],
)
def test_a_tied_log(log):
    assert why(log) is None


@pytest.mark.parametrize("tie", [LOCAL, REMOTE], ids=["local", "remote"])
@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (ONE, "test request"),
        (ONE + request(3.76), "test request"),
        (ONE + request(predicted_ms=4.77), "test request"),
        (ONE + request(prompt_n=9), "test request"),
        (ONE + request(predicted_ms=1) + request(1), "test request"),
        (ONE + ANSWER + ONE, "test request"),
        (ONE + ANSWER + reloaded(GPU), "test request"),
        (ONE + SLEEP + WAKE + LOADING + GPU + ANSWER, "test request"),
        (ONE + ANSWER + SHUTDOWN, "shows a shutdown"),
        (ONE + SHUTDOWN + ANSWER, "shows a shutdown"),
        (ONE + listening() + ANSWER, "another server on line"),
        (ONE + listening("127.0.0.2:1") + ANSWER, "another server on line"),
        (ONE + LOADED + ANSWER, "another server on line"),
        (ONE + BANNER + ANSWER, "another server on line"),
        (started(CPU) + ONE + ANSWER, "no clear shutdown"),
        (started("") + ONE + ANSWER, "no clear shutdown"),
        (started(CPU) + ONE + ONE + ONE + ANSWER, "no clear shutdown"),
        (ONE + started(CPU) + ONE + ANSWER, "no clear shutdown"),
        (started(CPU) + "Killed\n" + ONE + ANSWER, "no clear shutdown"),
        (request(1) + ONE + ANSWER, "no clear shutdown"),
        (BANNER + LOADING + CPU + ONE + ANSWER, "no clear shutdown"),
        (LOADING + CPU + LOADING + GPU + LOADED + listening() + ANSWER, "no clear shutdown"),
        (started(CPU) + BANNER + SHUTDOWN + ONE + ANSWER, "no clear shutdown"),
        (started(CPU) + ONE + SHUTDOWN + ONE + ANSWER, "no clear shutdown"),
        (ONE + started(CPU) + SHUTDOWN + ONE + ANSWER, "no clear shutdown"),
        (ONE + started(CPU) + reloaded(GPU) + ANSWER, "no clear shutdown"),
    ],
    ids=lambda value: value if len(value) < 30 else "log",
)
def test_an_untied_log(log, cause, tie):
    assert cause in why(log, tie)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"listeners": 2}, "2 processes listen"),
        ({"listener_changed": True}, "was replaced"),
        ({"servers_writing": 2}, "2 servers write"),
        ({"challenge": None, "challenge_error": "HTTP 501"}, "HTTP 501"),
        ({"challenge_was_logged": False}, "has the log open"),
        ({"challenge_was_logged": False, "listener": None}, "may be a copy"),
    ],
)
def test_an_observation_that_unties(changes, cause):
    assert cause in why(ONE + ANSWER, **changes)


@pytest.mark.parametrize(("address", "cause"), [("127.0.0.1:1", "port 1,"), ("0.0.0.0:9931", "address 0.0.0.0,")])
def test_only_a_local_server_must_have_the_logged_address(address, cause):
    log = started(GPU, address) + ANSWER
    assert cause in why(log)
    assert why(log, REMOTE) is None


@pytest.mark.parametrize("is_appended", [False, None])
def test_a_shutdown_counts_only_in_an_appended_file(is_appended):
    assert "appending" in why(started(CPU) + SHUTDOWN + ONE + ANSWER, is_appended=is_appended)
    assert why(ONE + SHUTDOWN + ONE + ANSWER, is_appended=is_appended) is None


@pytest.mark.parametrize("wrapping", ["journald", "journald JSON", "Docker", "Docker JSON", "Compose", "colours"])
@pytest.mark.parametrize("prefix", ["", "slot print_timing: id  0 | task 12345 | "], ids=["older", "newer"])
def test_a_wrapped_log_is_tied(wrapping, prefix):
    assert why(WRAPPINGS[wrapping](ONE + request(prefix=prefix)).decode()) is None


def test_a_log_that_follows_the_servers_own_file_is_a_copy():
    listener = LISTENER.model_copy(update={"has_log_open": False, "other_log": "/its.log"})
    assert "writes to /its.log" in why(ONE + ANSWER, listener=listener)


@pytest.mark.parametrize(
    ("limits", "is_possible"),
    [({}, True), ({"gpu_layers": 3}, True), ({"gpu_layers": 2}, False), ({"is_cpu_only": True}, False)],
)
def test_the_process_must_be_able_to_have_the_logged_placement(limits, is_possible):
    offload = Offload(placement="full", layers=Layers(claimed=3, placed=3, total=3))
    assert (why_impossible(offload, LISTENER.model_copy(update=limits)) is None) == is_possible
    assert why_impossible(Offload(placement="none"), LISTENER.model_copy(update=limits)) is None
