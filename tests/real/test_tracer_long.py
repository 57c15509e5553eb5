"""The tracer and `watch` in other people's builds, and on every architecture."""

import shutil
import socket
import subprocess
import sys

import pytest

from harness.checks.evidence import Process
from harness.checks.placement.check import disagreement_of, offload_of
from harness.checks.placement.from_log import offload_from_log
from harness.models.gguf_file import open_unhashed
from harness.observers.tracer import tracing
from harness.parsers.llama_log import read_facts
from harness.processes.observe import observation
from harness.system import environment, logfile
from tests.support import models
from tests.support.preloaded import compile_c
from tests.support.watching import ON_LAVAPIPE, placements, watch

pytestmark = pytest.mark.long


@pytest.fixture(scope="session")
def b9222(conda_forge):
    return conda_forge("llama.cpp=9222=cpu*") / "bin"  # it has the Vulkan backend too


def completion(bin_dir, model):
    return [bin_dir / "llama-completion", "-m", model, "-p", "Hi", "-n", 4, "-no-cnv", "--log-disable"]


@pytest.mark.parametrize(("more", "code", "placement"), [([], 0, "full"), (["-dev", "none"], 1, "none")])
def test_llama_completion_without_a_log(harness, b9222, canary, more, code, placement):
    result = watch(harness, *completion(b9222, canary), *more, code=code)
    assert placements(result) == [("canary.gguf", placement)]
    assert code == 0 or result.failure["class"] == "placement"


def test_the_output_is_the_same_under_watch(harness, b9222, canary):
    argv = [*map(str, completion(b9222, canary)[:-1]), "--temp", "0", "-dev", "none"]
    alone = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout.decode()
    assert harness("watch", "--", *argv, code=0).stdout == alone != ""


def test_tensor_parallel_buffers_are_their_devices(harness, b9222, canary):
    argv = [*completion(b9222, canary), "-sm", "tensor", "-fa", "on"]
    result = watch(harness, *argv, env={"GGML_VK_VISIBLE_DEVICES": "0,0"}, code=0)
    assert [(d["name"], d["software"]) for d in result.json["offload"]["devices"]] == [
        ("Vulkan0", True),
        ("Vulkan1", True),
    ]


def test_a_tensor_parallel_run_has_each_device_compared_alone(harness, b9222):
    """The default pin crashes with this split on lavapipe."""
    settings = ["run.env.GGML_VK_VISIBLE_DEVICES='0,0'", "run.args=[-sm, tensor]"]
    files = harness.verify("vulkan-software", "--bin-dir", b9222, settings=settings, code=0).json["files"]
    assert "arithmetic-quick-Vulkan1-device.log" in files


def test_the_main_model_on_the_cpu_and_the_draft_on_the_device(harness, b9222, canary, tmp_path):
    argv = [b9222 / "llama-speculative-simple", "-m", canary, "-md", shutil.copy(canary, tmp_path / "draft.gguf")]
    result = watch(harness, *argv, "-dev", "none", "-devd", "Vulkan0", "-ngld", 99, "-p", "Hi", "-n", 8, code=1)
    assert placements(result) == [("canary.gguf", "none"), ("draft.gguf", "full")]


def test_a_projector_that_encodes_an_image_on_the_cpu(harness, b9222, canary, tmp_path):
    (tmp_path / "image.ppm").write_bytes(b"P6 32 32 255\n" + bytes(32 * 32 * 3))
    argv = [b9222 / "llama-mtmd-cli", "-m", canary, "--mmproj", models.projector(tmp_path / "mmproj.gguf"), "--jinja"]
    result = watch(harness, *argv, "--no-mmproj-offload", "--image", "image.ppm", "-p", "Hi", "-n", 2, code=1)
    assert placements(result) == [("canary.gguf", "full"), ("mmproj.gguf", "none")]
    assert all(each["computed"] for each in result.json["watch"]["models"])


def test_a_llama_cpp_python_without_a_gpu_backend(harness, conda_forge, canary):
    """This release has llama.cpp of August 2025, and opens it with RTLD_LOCAL."""
    python = conda_forge("llama-cpp-python=0.3.16", "llama.cpp=*=cpu*") / "bin/python"
    script = f"import llama_cpp; llama_cpp.Llama({str(canary)!r}, n_gpu_layers=-1, verbose=False)('Hi', max_tokens=3)"
    result = watch(harness, python, "-c", script, code=1)
    assert placements(result) == [("canary.gguf", "none")]
    assert "has no GPU backend" in result.failure["summary"]


_USE_OLLAMA = """
"$0" serve & server=$!
until "$0" list; do sleep 0.2; done
echo "FROM $1" > Modelfile && "$0" create canary && "$0" run canary Hi && echo ANSWERED
kill $server; wait
"""


def test_ollama_is_static(harness, conda_forge, canary, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = {"OLLAMA_HOST": f"127.0.0.1:{probe.getsockname()[1]}", "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    ollama = conda_forge("ollama=0.24=cpu*") / "bin/ollama"
    result = watch(harness, "sh", "-c", _USE_OLLAMA, ollama, canary, env=env, code=4)
    assert "ANSWERED" in result.stderr
    assert "llama-harness explain" in result.check("trace")["detail"]


@pytest.mark.parametrize("build", [6191, 9222])
def test_verify_is_traced_in_other_releases(harness, conda_forge, build):
    result = harness.verify("cpu", "--bin-dir", conda_forge(f"llama.cpp={build}=cpu*") / "bin", code=0)
    assert [result.check(name)["status"] for name in ("trace", "operations")] == ["confirmed", "confirmed"]


def traced_load(argv, model, env, log):
    with tracing("run") as tracer, log.open("wb") as file:
        env = tracer.environment(environment.for_child(env))
        none = subprocess.DEVNULL  # without a terminal, llama-cli draws its spinner on stdout, into the log's lines
        subprocess.run([*map(str, argv)], env=env, stdin=none, stdout=none, stderr=file, check=False)
        traced = tracer.read().model_at(str(model))
        assert tracer.why_incomplete() is None
    seen = observation(open_unhashed(model), "text", status=0, traced=True)
    return Process(seen, read_facts(logfile.from_file(log), "text"), traced)


@pytest.fixture(scope="session")
def architectures(source_tree, vulkan_build, tmp_path_factory):
    """llama.cpp's generator of one small model for each architecture, compiled against the build's libraries."""
    folder = tmp_path_factory.mktemp("architectures")
    headers = [f"-I{source_tree / name}" for name in ("include", "ggml/include", "common", "src", "vendor")]
    libraries = [
        f"-L{vulkan_build}",
        f"-Wl,-rpath,{vulkan_build}",
        "-lllama-common",
        "-lllama",
        "-lggml",
        "-lggml-base",
    ]
    source = source_tree / "tests/test-llama-archs.cpp"
    subprocess.run(["c++", "-std=c++17", source, "-o", folder / "generate", *headers, *libraries], check=True)
    subprocess.run([folder / "generate", "-o", folder], check=True, capture_output=True)
    return sorted(folder.glob("*.gguf"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs lavapipe")
@pytest.mark.parametrize("layers", [99, 2])
def test_trace_and_log_agree_on_every_architecture(architectures, vulkan_build, tmp_path, layers):
    """Graphs are scheduled and not computed: Mesa takes over ten minutes to compile one kernel of some of them."""
    (tmp_path / "idle.c").write_text("int ggml_backend_graph_compute_async(void *backend, void *graph) { return 0; }")
    compile_c("-shared", "-fPIC", "idle.c", "-o", "idle.so")
    differing, env = {}, ON_LAVAPIPE | {"LD_PRELOAD": str(tmp_path / "idle.so")}
    for model in architectures:
        argv = [vulkan_build / "llama-cli", "-m", model, "-ngl", layers, "-fit", "off", "-c", 256, "-v"]
        process = traced_load([*argv, "-st", "-p", "Hi", "-n", 2], model, env, tmp_path / "log")
        traced, logged = offload_of(process), offload_from_log(process.log, process.observation.table)
        # The log gives sizes to 0.01 MiB, so only the trace shows that Plamo 2 leaves 8 bytes on the host.
        is_too_small = 0 < sum(process.observation.table.sizes[name] for name in traced.host_tensors) < 0.005 * 2**20
        agree = logged.placement == ("full" if is_too_small else traced.placement)
        if traced.source != "trace" or not agree or disagreement_of(process):
            differing[model.name] = disagreement_of(process) or (traced.summary, logged.summary)
    assert (differing, len(architectures) > 100) == ({}, True)
