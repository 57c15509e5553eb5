"""The soak, against the real llama-server. benchmarks/server_faults.c has the planted faults."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import httpx
import pytest

from benchmarks import soak
from tests.records.test_audit_derives_every_check import assert_each_loss_is_found
from tests.support import model_kinds
from tests.support.command import need, need_linux, wait_for
from tests.support.servers import llama_server

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("cpu_build", "no_arithmetic")]

FAST = ["server.soak.rate=100", "run.threads=1"]


@pytest.fixture
def planted(tmp_path):
    need_linux("the faults are preloaded")
    need("cc")
    return lambda *args: os.environ | soak.planted(tmp_path, *args)


def check_server(harness, url, duration, *more, code):
    return harness(
        "check-server", url, "--model=canary", "--no-placement", "--soak", duration, *more, "--json", code=code
    )


def test_a_healthy_server_passes_with_its_plots(harness, tmp_path):
    result = harness.verify("--soak", "12s", settings=FAST, code=0)
    kinds = {"short", "long", "conversation", "stream", "tools", "cancelled", "timed"}
    assert result.json["server"]["soak"]["kinds"].keys() == kinds
    assert [result.check(f"server.soak.{part}")["status"] for part in ("answers", "memory", "speed")] == ["pass"] * 3
    assert (harness.folder(result) / "soak.png").read_bytes().startswith(b"\x89PNG")
    harness("report", "--output", "report.html")
    assert (tmp_path / "report.html").read_text().count('<polyline class="line') == 4
    assert_each_loss_is_found(harness.folder(result), ["server.soak.observed.json"])


def test_a_leak_ends_the_soak(harness, cpu_build, canary, planted, tmp_path):
    with llama_server(cpu_build, canary, tmp_path / "log", "-t", "1", env=planted("leak")) as url:
        result = check_server(harness, url, "10m", "--set=server.soak.rate=100", code=1)
    assert (result.failure["class"], harness.audit(result)) == ("allocation", ("sound", "fail"))
    assert result.json["server"]["soak"]["seconds"] < 60


@pytest.mark.long
@pytest.mark.parametrize("fault", soak.FAULTS)
def test_a_planted_fault_is_caught_in_a_minute(tmp_path, planted, fault):
    assert soak.seconds_to_catch(tmp_path, fault) <= 60


@pytest.mark.long
def test_a_loss_of_speed_does_not_pass(harness, cpu_build, canary, planted, tmp_path):
    """It fails on a quiet host. On a busy one, the cause cannot be told."""
    with llama_server(cpu_build, canary, tmp_path / "log", "-t", "1", env=planted("slow", 110)) as url:
        speed = check_server(harness, url, "60s", code=None).check("server.soak.speed")
    assert speed["status"] == "fail" or "kept the host busy" in speed["detail"]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["embedding", "rerank", "completion"])
def test_other_kinds_of_model(harness, tmp_path, kind):
    model = getattr(model_kinds, kind)(tmp_path / "m.gguf")
    harness.verify("--model", model, "--soak", "15s", settings=FAST, code=0)


@pytest.mark.long
def test_a_short_soak_keeps_its_rate_and_is_inconclusive(harness, cpu_build, canary, tmp_path):
    with llama_server(cpu_build, canary, tmp_path / "log", "-t", "1", "--cache-ram", "-1") as url:
        result = check_server(harness, url, "10s", "--set=server.soak.rate=3", code=4)
    soaked = result.json["server"]["soak"]
    assert 10 < soaked["requests"] <= 3 * (soaked["seconds"] + 1)
    assert "soak for longer" in result.check("server.soak.memory")["detail"]
    assert "may grow without limit" in result.stderr


@pytest.mark.long
def test_other_peoples_prompts_are_no_leak(harness, cpu_build, canary, tmp_path):
    over = threading.Event()

    def others():
        while not over.wait(0.05):
            body = {"prompt": os.urandom(150).hex(), "n_predict": 1, "grammar": 'root ::= "a"'}
            httpx.post(f"{url}/completion", json=body, trust_env=False, timeout=60)

    with llama_server(cpu_build, canary, tmp_path / "log", "-t", "1") as url:
        (thread := threading.Thread(target=others)).start()
        try:
            result = check_server(harness, url, "40s", code=4)
        finally:
            over.set()
            thread.join()
    assert "other people's prompts" in result.check("server.soak.memory")["detail"]


@pytest.mark.long
def test_ctrl_c_ends_a_soak_that_hangs(cpu_build, canary, planted, tmp_path):
    log = tmp_path / "log"
    with llama_server(cpu_build, canary, log, "-t", "1", env=planted("queue")) as url:
        argv = [sys.executable, "-m", "harness", "check-server", url, "--model=canary", "--no-placement", "--soak=1h"]
        with subprocess.Popen(argv, cwd=tmp_path) as child:
            wait_for(lambda: "planted fault" in log.read_text(errors="replace"))
            child.send_signal(signal.SIGINT)
            sent = time.monotonic()
            assert (child.wait(20), time.monotonic() - sent < 5) == (130, True)
    record = json.loads(next(tmp_path.glob("logs/*/record.json")).read_text())
    assert (record["verdict"], record["server"]["soak"]["requests"] > 10) == ("inconclusive", True)
