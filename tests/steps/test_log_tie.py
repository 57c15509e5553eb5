"""The challenge, against a mock of /completion."""

import os
import threading

import httpx
import pytest

from harness.features.server import log_tie
from harness.programs.endpoint import Endpoint
from tests.support.server_logs import GPU, request, started
from tests.support.servers import free_port

TIMINGS = {"cache_n": 0, "prompt_n": 10, "prompt_ms": 3.749, "predicted_n": 2, "predicted_ms": 4.784}


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "server.log"
    path.write_text(started(GPU))
    return path


def append(log):
    with log.open("a") as file:
        file.write(request())


def observe(log, on_request=lambda: None, status=200, timings=TIMINGS):
    def answer(sent):
        on_request()
        return httpx.Response(status, json={"timings": timings})

    url = f"http://127.0.0.1:{free_port()}"
    with httpx.Client(base_url=url, transport=httpx.MockTransport(answer)) as client:
        return log_tie.observe_tie(Endpoint(url, client, 5, log.with_name("requests.jsonl")), log)


def test_a_log_that_lags_is_waited_for(log):
    tie = observe(log, threading.Timer(0.2, append, [log]).start)
    assert (tie.challenge_was_logged, tie.challenge.prompt_ms, tie.listener) == (True, 3.749, None)


def test_a_log_that_was_rotated_is_searched_from_its_start(log):
    assert observe(log, lambda: log.write_text(request())).challenge_was_logged


def test_figures_that_were_in_the_log_before_do_not_count(log, monkeypatch):
    monkeypatch.setattr(log_tie, "WAIT_SECONDS", 0.1)
    append(log)
    assert not observe(log).challenge_was_logged


def test_a_pipe_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert not observe(tmp_path / "pipe").challenge_was_logged


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ({"status": 501}, "HTTP 501"),
        ({"timings": None}, "not what"),
        ({"timings": TIMINGS | {"prompt_ms": "nan"}}, "not what"),
    ],
)
def test_a_server_that_gives_no_timings(log, answer, error):
    tie = observe(log, **answer)
    assert tie.challenge is None
    assert error in tie.challenge_error
