"""`watch` and the tracer, in programs that use the default pin's libraries."""

import hashlib
import json
import os
import shutil
import signal
import subprocess

import pytest

from tests.support import models
from tests.support.command import COMMAND, wait_for
from tests.support.watching import FULL, ON_LAVAPIPE, build_app, placements, watch

pytestmark = pytest.mark.real

NONE = ("--expect", "none")


def _app(build, source_tree, tmp_path_factory):
    headers = [source_tree / "include", source_tree / "ggml/include"]
    return build_app(tmp_path_factory.mktemp("app") / "app", headers, build)


@pytest.fixture(scope="session")
def app(vulkan_build, source_tree, tmp_path_factory):
    return _app(vulkan_build, source_tree, tmp_path_factory)


@pytest.fixture(scope="session")
def cpu_app(cpu_build, source_tree, tmp_path_factory):
    return _app(cpu_build, source_tree, tmp_path_factory)


def test_a_full_offload_without_a_log(harness, app, canary):
    result = watch(harness, app, "load", canary, 99, "decode", 1, 2, code=0)
    record = result.json
    assert record["model"]["sha256"] == hashlib.sha256(canary.read_bytes()).hexdigest()
    assert (record["offload"]["backend"], record["offload"]["kv_cache"]) == ("vulkan", "device")
    assert any("libggml-vulkan" in path for path in record["watch"]["libraries"])
    assert not any("llama-harness-trace" in path for path in record["watch"]["libraries"])
    assert result.check("operations")["detail"].endswith("the host ran 1 GET_ROWS")
    refused = watch(harness, app, "load", canary, 99, "decode", 1, 1, flags=("--expect", "full"), code=1)
    assert "software" in refused.failure["summary"]


def test_a_crash_after_a_full_offload(harness, app, canary):
    result = watch(harness, app, "load", canary, 99, "decode", 1, 1, "crash", code=1)
    assert (result.failure["class"], placements(result)) == ("crash", [("canary.gguf", "full")])


def test_a_crash_that_the_parent_hides(harness, cpu_app, canary):
    script = '"$0" load "$1" 0 decode 1 1 crash; echo "status $?"'
    result = watch(harness, "sh", "-c", script, cpu_app, canary, flags=NONE, code=1)
    assert (result.failure["class"], result.json["watch"]["status"]) == ("crash", 0)
    assert "status 139" in result.stderr


def test_a_build_without_a_gpu_backend(harness, cpu_app, canary):
    failure = watch(harness, cpu_app, "load", canary, 99, "decode", 1, 1, code=1).failure
    assert "found none" in failure["summary"]
    assert "has no GPU backend" in failure["summary"]


def test_each_load_has_its_own_placement_when_addresses_are_used_again(harness, app, canary, tmp_path):
    tied = models.tied_embeddings(tmp_path / 'ti"ed model.gguf')
    steps = [
        word for load in ((canary, 99), (tied, 99), (canary, 2)) for word in ("load", *load, "decode", 1, 1, "free")
    ]
    result = watch(harness, app, *steps, code=1)
    assert placements(result) == [("canary.gguf", "full"), (tied.name, "full"), ("canary.gguf", "partial")]
    partial = result.json["watch"]["models"][2]["offload"]
    assert "blk.0.ffn_up.weight" in partial["host_tensors"]
    assert partial["host_operations"]["MUL_MAT"] >= 7


def test_work_that_is_sent_to_a_device_for_a_large_batch_is_no_offload(harness, app, canary):
    result = watch(harness, app, "load", canary, 0, "decode", 40, 1, "decode", 1, 1, flags=NONE, code=0)
    assert '"backend":"Vulkan0"' in (harness.folder(result) / "watch.trace.jsonl").read_text()


def test_enforce_stops_the_program_before_it_has_a_result(harness, cpu_app, canary):
    steps = ["load", canary, 99, "say", "LOADED", "decode", 1, 1, "say", "DECODED"]
    result = watch(harness, cpu_app, *steps, flags=(*FULL, "--enforce"), code=1)
    assert ("LOADED" in result.stderr, "DECODED" in result.stderr) == (True, False)
    assert (result.failure["class"], result.json["watch"]["stopped_by"]) == ("placement", "enforce")
    assert "DECODED" in watch(harness, cpu_app, *steps, flags=(*NONE, "--enforce"), code=0).stderr


def test_threads_forks_shards_and_closed_descriptors(harness, cpu_app, canary, tmp_path):
    first = models.split(canary, tmp_path)[0]
    steps = ["load", canary, 0, "reuse", "own", "threads", 4, "fork", "load", first, 0, "decode", 1, 1]
    result = watch(harness, "sh", "-c", '"$@"; true', "sh", cpu_app, *steps, flags=NONE, code=0)
    assert [len(each["identity"]["shards"]) for each in result.json["watch"]["models"]] == [0, 3]
    assert (harness.folder(result) / "watch.trace.jsonl").read_text().count('{"graph"') == 5
    assert (tmp_path / "own").read_bytes() == b""


def test_the_trace_does_not_grow_with_the_work(harness, cpu_app, canary):
    result = watch(harness, cpu_app, "load", canary, 0, "decode", 2, 100, "decode", 1, 100, flags=NONE, code=0)
    assert (harness.folder(result) / "watch.trace.jsonl").read_text().count('{"graph"') == 2


def test_a_model_that_is_deleted_after_loading_is_hashed(harness, cpu_app, canary, tmp_path):
    shutil.copy(canary, tmp_path / "m.gguf")
    result = watch(harness, cpu_app, "load", "m.gguf", 0, "remove", "m.gguf", "decode", 1, 1, flags=NONE, code=0)
    assert result.json["model"]["sha256"] == hashlib.sha256(canary.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("script", "check", "said"),
    [
        ('"$0" load m.gguf 0', "trace", "computed nothing"),
        ('"$0" load m.gguf 0 decode 1 1 limit 10 decode 2 1', "trace", "could not write"),
        ('"$0" load m.gguf 0 decode 1 1; env -i "$0" load m.gguf 0 wait', "trace", "without the tracer"),
        ('"$0" load m.gguf 0 decode 1 1; env -u HARNESS_TRACE_FOLDER "$0" wait', "trace", "FOLDER was not passed"),
        ('"$0" load m.gguf 0 decode 1 1; echo >> m.gguf', "model", "changed while it was in use"),
    ],
)
def test_what_cannot_be_told_is_inconclusive(harness, cpu_app, canary, tmp_path, script, check, said):
    shutil.copy(canary, tmp_path / "m.gguf")
    result = watch(harness, "sh", "-c", script, cpu_app, flags=NONE, code=4)
    assert (result.json["watch"]["status"], said in result.check(check)["detail"]) == (0, True)


def test_a_stopped_server_with_a_draft_model_and_a_projector(harness, vulkan_build, canary, tmp_path):
    draft, projector = shutil.copy(canary, tmp_path / "draft.gguf"), models.projector(tmp_path / "mmproj.gguf")
    server = [vulkan_build / "llama-server", "-m", canary, "--host", tmp_path / "s.sock", "-c", 512, "-dev", "none"]
    server += ["-md", draft, "-devd", "Vulkan0", "-ngld", 99, "--mmproj", projector, "--no-mmproj-offload"]
    argv = [*COMMAND, "watch", *FULL, "--json", "--", *map(str, server)]
    with (tmp_path / "log").open("w") as log:
        watcher = subprocess.Popen(argv, env=os.environ | ON_LAVAPIPE, stdout=subprocess.PIPE, stderr=log)
    wait_for(lambda: "listening on" in (tmp_path / "log").read_text() or watcher.poll() is not None, seconds=300)
    watcher.send_signal(signal.SIGTERM)
    record = json.loads(watcher.communicate()[0])
    assert (record["failure"]["class"], record["watch"]["stopped_by"]) == ("placement", "user")
    found = {each["identity"]["filename"]: each["offload"]["placement"] for each in record["watch"]["models"]}
    assert found == {"canary.gguf": "none", "draft.gguf": "full", "mmproj.gguf": "none"}
