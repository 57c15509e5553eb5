"""The tracer in `verify`."""

import subprocess

import pytest

from tests.records.test_audit_derives_every_check import assert_each_loss_is_found
from tests.support.command import ONE_SPEED_TEST, need

pytestmark = pytest.mark.real


def test_each_process_is_traced_and_audit_needs_its_trace(harness, cpu_build, canary, tmp_path):
    # The user's own preloaded library stays in the process.
    (tmp_path / "own.c").write_text(
        '#include <stdio.h>\n__attribute__((constructor)) void f(void) { fputs("OWN LIBRARY\\n", stderr); }'
    )
    subprocess.run([need("cc"), "-shared", "-fPIC", "own.c", "-o", "own.so"], check=True)
    settings = ["server={}", f"run.env.LD_PRELOAD={tmp_path}/own.so"]
    result = harness.verify("cpu", "--model", canary, settings=settings, code=0)
    record, folder = result.json, harness.folder(result)
    assert (record["offload"]["source"], record["server"]["offload"]["source"]) == ("trace", "trace")
    assert [result.check(name)["status"] for name in ("trace", "operations")] == ["confirmed", "confirmed"]
    assert "OWN LIBRARY" in (folder / "run.log").read_text()
    assert record["run"]["env"]["LD_PRELOAD"] == f"{tmp_path}/own.so"
    assert_each_loss_is_found(folder, [f"{name}.trace.jsonl" for name in ("run", "canary", "server")])


def test_a_partial_offload_names_what_is_on_the_host(harness, vulkan_build):
    settings = ["run.args=[-ot, 'blk.1.ffn_up=CPU']"]
    result = harness.verify("vulkan-software", settings=settings, code=1)
    offload = result.json["offload"]
    assert (offload["host_tensors"], offload["host_operations"]["MUL_MAT"]) == (["blk.1.ffn_up.weight"], 1)
    assert "blk.1.ffn_up.weight, and runs 1 MUL_MAT" in result.failure["summary"]


def test_a_server_with_attention_on_the_host(harness, vulkan_build):
    result = harness.verify("vulkan-software", settings=["server.args=[-fa, on, -ctk, bf16, -ctv, f16]"], code=1)
    assert "attention runs on the host" in result.check("server.placement")["detail"]


def test_timed_processes_are_not_traced(harness, cpu_build, tmp_path):
    """The loader writes one file for each process, with the libraries that it loads."""
    harness("build", "cpu", ONE_SPEED_TEST, code=0)
    harness("bench", "cpu", ONE_SPEED_TEST, env={"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": f"{tmp_path}/ld"}, code=0)
    logs = [path.read_text() for path in tmp_path.glob("ld.*")]
    traced = {
        name: {"harness-trace" in log for log in logs if f"/{name} [0]" in log} for name in ("llama-cli", "llama-bench")
    }
    assert traced == {"llama-cli": {True, False}, "llama-bench": {False}}
