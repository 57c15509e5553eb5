"""llama-cpp-python."""

import socket
import subprocess
import sys
import zipfile
from contextlib import contextmanager

import httpx
import pytest

from tests.support.command import wait_for

pytestmark = pytest.mark.real


@contextmanager
def serving(binding_python, model, log, *args):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    argv = [
        binding_python,
        "-m",
        "llama_cpp.server",
        "--model",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        *args,
    ]
    with log.open("w") as file, subprocess.Popen(argv, stdout=file, stderr=file) as server:
        try:
            wait_for(lambda: "Uvicorn running" in log.read_text())
            yield str(httpx.URL(scheme="http", host="127.0.0.1", port=port))
        finally:
            server.kill()


def test_a_wheel_passes_through_the_binding(harness, cpu_wheel):
    result = harness.verify("--wheel", cpu_wheel, code=0)
    assert result.check("trace")["status"] == "confirmed"
    assert result.json["artifact"]["declared"]["version"] == "0.3.38"
    assert harness.audit(result) == ("sound", "pass")


def test_a_wheel_that_came_out_cpu_only_says_so(harness, cpu_wheel):
    failure = harness.verify("cuda", "--wheel", cpu_wheel, code=1).failure
    assert (failure["class"], "CPU-only" in failure["summary"], "GGML_CUDA" in failure["hint"]) == (
        "device",
        True,
        True,
    )


def test_every_control_fails_through_the_binding(harness, wheel_of, vulkan_build):
    found = harness("self-test", "vulkan-software", "--wheel", wheel_of(vulkan_build), "--json", code=0).json
    assert [each["result"] for each in found["trials"]] == ["as expected"] * 7
    assert {each["is_within"] for each in found["distances"]} == {True}


def test_an_installed_binding(harness, binding_python):
    assert harness.verify("--python", binding_python, code=0).json["subject"] == "python"
    assert "has no llama-cpp-python" in harness.verify("--python", sys.executable, code=2).stderr


def test_its_server(harness, binding_python, cpu_wheel, canary, vulkan_build, wheel_of, tmp_path):
    with serving(binding_python, canary, log := tmp_path / "server.log", "--model_alias", "ours") as url:
        flags = ("check-server", url, "--model", canary, "--json")
        result = harness(*flags, "--log", log, "--expect", "none", "--wheel", cpu_wheel, code=0)
        assert result.check("server.libraries")["status"] == "pass"
        assert harness.audit(result) == ("sound", "pass")
        assert harness(*flags, "--log", log, "--expect", "full", code=1).failure["class"] == "placement"
        (copy := tmp_path / "copy.log").write_text(log.read_text())
        harness(*flags, "--log", copy, code=4)
        other = harness(*flags, "--no-placement", "--wheel", wheel_of(vulkan_build), code=1)
        assert other.check("server.libraries")["status"] == "fail"


def test_its_server_with_another_template(harness, binding_python, canary, tmp_path):
    with serving(binding_python, canary, tmp_path / "server.log", "--chat_format", "llama-2") as url:
        result = harness("check-server", url, "--model", canary, "--no-placement", "--json", code=1)
    assert result.check("server.template")["status"] == "fail"


@pytest.mark.parametrize(
    ("tag", "python", "reason"),
    [("py3-none-win_amd64", ">=3.8", "not a supported wheel"), ("py3-none-any", ">=3.99", "a different Python")],
)
def test_a_wheel_that_pip_refuses_fails(harness, cpu_wheel, tag, python, reason):
    name = cpu_wheel.name.replace("py3-none-any", tag)
    with zipfile.ZipFile(cpu_wheel) as old, zipfile.ZipFile(name, "w") as new:
        for each in old.namelist():
            new.writestr(each, old.read(each) + f"Requires-Python: {python}\n".encode() * each.endswith("METADATA"))
    failure = harness.verify("--wheel", name, code=1).failure
    assert (failure["class"], reason in failure["summary"]) == ("runtime-environment", True)
