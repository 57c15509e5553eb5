"""Logs of real servers, tied to the process that answers."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from harness.features.server.checks.log_tie import why_untied
from harness.features.server.log_tie import observe_tie
from harness.parsers.llama_log import read_facts
from harness.programs.endpoint import connect
from harness.system import logfile
from tests.support.command import wait_for
from tests.support.servers import free_port

pytestmark = pytest.mark.real

OTHER_LOAD = ("--no-kv-offload", "--override-tensor", "ffn_up=CPU", "-v")


def is_healthy(port):
    with suppress(httpx.HTTPError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 200
    return False


@pytest.fixture
def log(tmp_path):
    return tmp_path / "server.log"


@pytest.fixture
def serve(cpu_build, canary, log):
    @contextmanager
    def start(port, *args, output=None):
        """Run a server that appends to the log, and kill it afterwards."""
        argv = [cpu_build / "llama-server", "-lv", "4", "-t", "1", "-m", canary, "-c", "512", "--port", str(port)]
        argv += args
        with log.open("ab") as file, subprocess.Popen(argv, stdout=output or file, stderr=subprocess.STDOUT) as server:
            try:
                wait_for(lambda: is_healthy(port))
                yield server
            finally:
                server.kill()

    return start


def why(port, log):
    with connect(f"http://127.0.0.1:{port}", None, 60, log.with_name("requests.jsonl")) as endpoint:
        tie = observe_tie(endpoint, log)
    return why_untied(read_facts(logfile.from_file(log)), tie)


def test_the_live_log_is_tied_and_a_copy_is_not(serve, log):
    with serve(port := free_port()):
        assert why(port, log) is None
        assert "may be a copy" in why(port, shutil.copy(log, log.with_name("copy.log")))


def test_a_log_behind_a_pipe(serve, log):
    with (
        subprocess.Popen(["tee", log], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as tee,
        serve(port := free_port(), output=tee.stdin),
    ):
        assert why(port, log) is None


def test_a_restart_into_the_same_log(serve, log):
    with serve(port := free_port(), *OTHER_LOAD) as first:
        assert why(port, log) is None
        first.terminate()
        first.wait()
    for _ in ("after a shutdown", "after a kill"):
        with serve(port):
            assert why(port, log) is None


def test_a_quiet_server_after_a_killed_one(serve, log):
    with serve(port := free_port()):
        assert why(port, log) is None
    with serve(port, "-lv", "2"):
        assert "did not log the timings" in why(port, log)


def test_two_servers_with_one_log(serve, log):
    with serve(first := free_port(), *OTHER_LOAD), serve(second := free_port()):
        assert "servers write" in why(second, log)
        assert f"port {second}, not {first}" in why(first, log)


def test_two_servers_on_one_port(serve, log):
    with ExitStack() as servers:
        port = free_port()
        for _ in range(2):
            servers.enter_context(serve(port, "--reuse-port"))
        wait_for(lambda: log.read_text().count("listening on") == 2)
        assert "2 processes listen" in why(port, log)


def test_a_server_that_slept_is_judged_on_its_reload(serve, log):
    with serve(port := free_port(), "--sleep-idle-seconds", "1"):
        wait_for(lambda: "server is entering sleeping state" in log.read_text())
        lines_before = log.read_text().count("\n")
        assert why(port, log) is None
        load = read_facts(logfile.from_file(log)).load
        assert load.is_real
        assert load.start.number > lines_before
