"""The commands of the how-to pages, each page in an empty folder.

No GPU is needed: `./recipes` has a `cuda` and a `vulkan` that use the CPU. Pages that would take further builds of
llama.cpp get pins of the tiny project, which builds the stand-ins.
"""

import json
import platform
import shutil
import sys
from pathlib import Path

import pytest

from harness import load_record
from tests.support import logs
from tests.support.command import ROOT, need
from tests.support.pages import blocks_in, run_script
from tests.support.servers import llama_server, stop, write_model_tar
from tests.support.stand_ins import NO_ARITHMETIC

PAGES = ROOT / "docs/how-to"
NOT_RUN = {"contribute": "it runs the tests", "set-up-a-backend": "it installs toolkits, and builds with them"}
real, long = pytest.mark.real, pytest.mark.long


@pytest.fixture
def page(request):
    """The page that the test is named after."""
    return PAGES / f"{request.node.name.removeprefix('test_').replace('_', '-')}.md"


@pytest.fixture
def follow(page, canary):
    Path("recipes/pins").mkdir(parents=True, exist_ok=True)
    for name in ("cuda", "vulkan"):
        Path(f"recipes/{name}.yaml").write_text("source: default\nbackend: cpu\n")
    for name in ("m.gguf", "model.gguf", "tuned.gguf"):
        shutil.copy(canary, name)

    def run(changes=None, before=""):
        script = "".join(blocks_in(page))
        for old, new in (changes or {}).items():
            assert old in script
            script = script.replace(old, str(new))
        return run_script(f"{before}\n{script}")

    return run


@pytest.fixture
def tiny(follow, runnable_project, tmp_path, monkeypatch):
    """The tiny project, as the pins `default` and `v0.7.0`, with a cache of its own."""
    monkeypatch.setenv("LLAMA_HARNESS_CACHE", str(tmp_path / "cache"))
    Path("recipes/pins").mkdir(parents=True, exist_ok=True)
    for name in ("cpu", "portable"):  # a shipped recipe would find the shipped pins first
        shutil.copy(ROOT / f"recipes/{name}.yaml", "recipes")
    for path in Path("recipes").glob("*.yaml"):
        path.write_text(path.read_text() + NO_ARITHMETIC)
    runnable_project.git("tag", "v0.7.0")
    for name in ("default", "v0.7.0"):
        pin = {"commit": runnable_project.head, "from": [str(runnable_project.path)]}
        Path(f"recipes/pins/{name}.yaml").write_text(json.dumps(pin))
    return runnable_project


def records(kind):
    found = map(load_record, sorted(Path().glob("logs/2*/record.json")))
    return [each for each in found if each.kind == kind]


def test_every_page_has_a_test():
    untested = {each.stem for each in PAGES.iterdir() if f"test_{each.stem.replace('-', '_')}" not in globals()}
    assert untested == set(NOT_RUN)


@real
def test_build_to_ship(follow, tiny, stand_ins):
    need("qemu-x86_64")
    options = "".join(f'option({name} "" ON)\n' for name in ("GGML_OPENMP", "LLAMA_OPENSSL", "GGML_BACKEND_DL"))
    options += 'option(GGML_CPU_ALL_VARIANTS "" OFF)\n'
    commit = tiny.commit({"CMakeLists.txt": stand_ins.sources()["CMakeLists.txt"] + options})
    Path("recipes/pins/default.yaml").write_text(json.dumps({"commit": commit, "from": [str(tiny.path)]}))
    follow()
    assert {each.recipe.run.emulate for each in records("verify")} == {None, "Nehalem"}


@long
def test_check_a_server(follow, page, cpu_build, vulkan_build, tmp_path):
    write_model_tar(tmp_path)
    Path("test.jsonl").write_text('{"question": "What is the capital of Italy?", "answer": "Rome"}\n')
    recipe = blocks_in(page, "yaml")[0].replace("backend: cuda", "backend: cpu")
    recipe = recipe.replace("client: model_client.py", f"client: [{sys.executable}, model_client.py]")
    Path("tuned.yaml").write_text(f"{recipe}    match: contains\n")
    with llama_server(cpu_build, tmp_path / "model.gguf", tmp_path / "server.log") as url:
        try:
            follow({"http://127.0.0.1:9931": url, "--expect full": "--expect none"})
        finally:
            kept = [each.server.pid for each in records("verify") if each.server and each.server.pid]
            for pid in kept:
                stop(pid)
    assert len(kept) == 1


@real
def test_check_a_deployment(follow, page, cpu_build):
    Path("recipes/cuda.yaml").write_text(f"source: default\nbackend: cpu\n{NO_ARITHMETIC}")
    Path("unit.yaml").write_text(blocks_in(page, "yaml")[0].replace("cuda", "cpu") + NO_ARITHMETIC)
    Path("models").mkdir()
    shutil.copy("model.gguf", "models")
    follow({"--soak 10m": "--soak 8s --set server.soak.rate=100"}, before="llama-harness verify unit.yaml")
    assert {each.deployment.address[-4:] for each in records("verify")} == {"8080", "9931"}


@long
def test_convert_a_model(follow, cpu_build, tmp_path):
    write_model_tar(tmp_path)
    follow({"ORG/NAME@v2": "HuggingFaceTB/SmolLM2-135M-Instruct", "theirs.gguf": "out.gguf"})
    assert [each.model.quantization for each in records("verify")] == ["Q8_0", "Q4_K_M"]


def test_diagnose_a_log(follow):
    log = logs.load_log([("CPU_Mapped", 1), ("CUDA0", 100)], device="CUDA0 (NVIDIA H100)")
    Path("server.log").write_text(log)
    assert follow(before="docker() { cat server.log; }").count("placement full;") == 2


@real
def test_find_a_regression(follow, tiny, stand_ins):
    bad = tiny.commit(stand_ins.sources(reply="WRONG"))
    tiny.commit({"README": "A later change"})
    shutil.copy("recipes/cuda.yaml", "tuned.yaml")
    follow({"~/src/llama.cpp": tiny.path})
    assert len(records("compare")) == 3
    assert records("bisect")[0].bisection.first_bad == (bad,)


@long
def test_measure_and_tune(follow, cpu_build):
    follow({"--budget 300": "--budget 60"})
    assert len(records("bench")) == 4
    assert "context: 16384" in Path("tuned.yaml").read_text()


@real
def test_prove_the_harness(follow, cpu_build):
    assert "damaged-canary" in follow()


@real
def test_run_a_nightly(follow, page, tiny):
    matrix = blocks_in(page, "yaml")[0].replace(", set: [expect.device=H100]", "")
    Path("nightly.yaml").write_text(f"{matrix}source: {tiny.path}\n")
    shutil.copy("recipes/vulkan.yaml", "recipes/vulkan-software.yaml")
    # The first run fails, since its model answers wrongly. `--failed` then runs the same cells again.
    first = {"nightly.yaml            # run": "nightly.yaml && exit 9 || test $? = 1; unset STAND_IN_REPLY #"}
    assert "cuda@default+h100" in follow(first, before="export STAND_IN_REPLY=no")
    assert sorted(each.verdict for each in records("verify")) == ["fail"] * 6 + ["pass"] * 6
    assert "vulkan-software" in Path("report.html").read_text()


@real
def test_sign_off_a_release(follow, page, tiny):
    Path("release.yaml").write_text(f"recipes: [cuda]\n{blocks_in(page, 'yaml')[0]}")
    follow()
    assert len(list(Path("gathered").glob("*/*/attestation.intoto.jsonl"))) == 1


@real
def test_upgrade_llama_cpp(follow, page, cpu_build):
    shutil.make_archive("old", "tar", cpu_build.parent, "bin")
    Path("recipes/cuda.yaml").write_text(f"source: default\nbackend: cpu\n{NO_ARITHMETIC}")
    Path("production.yaml").write_text(blocks_in(page, "yaml")[0].replace("cuda", "cpu") + NO_ARITHMETIC)
    parts = "--parts flags,defaults,api"  # speeds are noisy here
    same = {
        "old.tar.gz": "old.tar",
        "new.tar.gz": f"old.tar {parts}",
        "--mlock": "--api-key SeCrEt",
        "v0.7.0 default": f"default default {parts}",
    }
    assert follow(same).count("B can take A's place") == 2
    assert "compare.api" in Path("upgrade.html").read_text()
    assert not [path for path in Path().glob("logs/*/*") if b"SeCrEt" in path.read_bytes()]


@real
def test_verify_existing_binaries(follow, cpu_build, podman, cpu_wheel, binding_python):
    shutil.make_archive("llama-b9222-bin-ubuntu-cuda-x64", "zip", cpu_build.parent, "bin")
    shutil.make_archive("llama-cuda", "gztar", cpu_build.parent, "bin")
    Path("runtime").mkdir()
    shutil.copy(cpu_build / "libggml-base.so", "runtime/libcudart.so.12")
    shutil.make_archive("cudart-llama-cuda", "gztar", ".", "runtime")
    podman.image("registry.example/llama:server-cuda", cpu_build)
    shutil.copy(cpu_wheel, "llama_cpp_python-0.3.38-py3-none-linux_x86_64.whl")
    follow({"/srv/app/.venv": binding_python.parent.parent})
    assert {each.subject for each in records("verify")} == {"archive", "image", "wheel", "python"}


@long
def test_verify_other_kinds_of_model(follow, cpu_build):
    follow()
    assert [each.workload for each in records("verify")] == ["embedding", "vision"]


@real
def test_watch_a_program(follow, cpu_build, binding_python):
    Path("app.py").write_text("from llama_cpp import Llama\nLlama('model.gguf', verbose=False)('Hi')\n")
    programs = f'PATH="{cpu_build}:$PATH"'
    # Both programs run on the CPU, which is the failure that the page shows.
    changes = {"python app.py": f"{binding_python} app.py || test $? = 1"}
    follow(changes | {"-m model.gguf": "-m model.gguf --port 0 || test $? = 1"}, before=programs)
    assert [each.failure.class_ for each in records("watch")] == ["placement"] * 2


@long
def test_work_without_a_network(follow, cpu_build):
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    here = {"linux-aarch64": f"linux-{platform.machine()}", "3.12": python, "/models/": ""}
    follow(here)
    assert records("verify")[-1].model.filename == "model.gguf"
