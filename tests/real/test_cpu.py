import hashlib
import json
import shutil
import subprocess

import jsonschema
import numpy as np
import pytest

import harness as api
from harness.models.canary import canary_tensors
from harness.models.canary_circuit import BLOCKS
from harness.models.header import read_header
from tests.support import models
from tests.support.command import ROOT
from tests.support.records import read, unpack_samples

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("cpu_build", "no_arithmetic")]

COMMIT = "f5e6915c28f10330885fcb9243a93ae98d3115ab"


def test_cpu_passes_and_the_record_is_whole(harness):
    result = harness.verify("cpu", code=0)
    record, folder = result.json, harness.folder(result)
    assert (record["verdict"], record["failure"], record["run"]["reply"]) == ("pass", None, "READY")
    assert (record["offload"]["placement"], record["offload"]["backend"]) == ("none", "cpu")
    assert record["source"]["commit"] == COMMIT
    assert record["build"]["options"]["GGML_VULKAN"] == "OFF"
    assert record["build"]["compilers"]["CXX"]["version"]
    assert record == json.loads((folder / "record.json").read_text())
    beside = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    assert record["files"] == {name: digest for name, digest in beside.items() if name != "record.json"}
    jsonschema.validate(record, json.loads((ROOT / "docs/schemas/record.schema.json").read_text()))


def test_a_second_run_fetches_and_compiles_nothing(harness, cpu_build):
    before = {path: path.stat().st_mtime_ns for path in cpu_build.iterdir()}
    record = harness.verify("cpu", "--source", "/nowhere", code=0).json
    assert record["build"]["reused"]
    assert not {"source.log", "configure.log", "build.log"} & set(record["files"])
    assert before == {path: path.stat().st_mtime_ns for path in cpu_build.iterdir()}


def test_a_copied_bin_folder_loads_its_own_libraries(harness, cpu_build, tmp_path):
    copy = shutil.copytree(cpu_build, tmp_path / "it's a cöpy", symlinks=True)
    result = harness.verify("cpu", "--bin-dir", copy, code=0)
    loaded = json.loads((harness.folder(result) / "run.observed.json").read_text())["loaded"]
    assert len(loaded) > 4
    assert all(path.startswith(str(copy)) for path in loaded)
    assert result.json["source"] is None


@pytest.mark.parametrize("library", ["libllama.so", "libggml-cpu.so"])
def test_a_preloaded_library_under_another_name_does_not_pass(harness, cpu_build, tmp_path, library):
    other = shutil.copytree(cpu_build, tmp_path / "copy", symlinks=True) / "other.so"
    other.write_bytes((cpu_build / library).read_bytes() + b"changed")
    result = harness.verify("cpu", settings=[f"run.env.LD_PRELOAD={other}"], code=1)
    assert result.check("libraries")["status"] == "fail"


MATRICES = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
DAMAGE = {
    "zeroed": lambda matrix: matrix * 0,
    "negated": lambda matrix: -matrix,
    "shuffled": lambda matrix: np.random.default_rng(0).permutation(matrix.ravel()).reshape(matrix.shape),
}


@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("block", range(BLOCKS))
def test_damage_to_any_matrix_changes_the_canarys_reply(block, matrix, cpu_build, tmp_path):
    name = f"blk.{block}.{matrix}.weight"
    for kind, damage in DAMAGE.items():
        tensors = canary_tensors()
        path = models.variant(tmp_path / f"{kind}.gguf", tensors=tensors | {name: damage(tensors[name])})
        record = api.verify(api.load_recipe("cpu", model=path, overrides=["expect.reply=READY"]), bin_dir=cpu_build)
        assert (kind, record.verdict, record.failure.class_) == (kind, "fail", "output")


@pytest.mark.parametrize("cache_type", ["q8_0", "q4_0"])
def test_the_canary_passes_with_a_quantized_cache(harness, cache_type):
    harness.verify("cpu", settings=[f"run.cache_type_{each}={cache_type}" for each in "kv"], code=0)


def test_a_users_model_needs_only_tokens_and_the_canary_runs_too(harness, tmp_path):
    result = harness.verify("cpu", "--model", models.tied_embeddings(tmp_path / "tied.gguf"), code=0)
    assert result.json["run"]["reply"] == "a" * 16
    assert result.check("canary")["status"] == "pass"


def test_the_echoed_prompt_is_not_the_reply(harness, tmp_path):
    model = models.tied_embeddings(tmp_path / "tied.gguf")
    assert harness.verify("cpu", "--model", model, settings=["expect.reply=READY"], code=1).failure["class"] == "output"


def test_a_prompt_may_imitate_the_screen(harness):
    prompt = json.dumps("a\\n\n> b\n\nAssistant:\nNO\n> ")
    assert harness.verify("cpu", settings=[f"run.prompt={prompt}"], code=0).json["run"]["reply"] == "READY"


def test_a_failed_generation_fails_although_llama_cli_exits_0(harness):
    result = harness.verify("cpu", settings=["run.context=256", f"run.prompt={'READY ' * 100}"], code=1)
    assert result.check("run")["status"] == "pass"
    assert result.failure["class"] == "output"
    assert "context" in result.failure["summary"]


def test_a_split_model_runs(harness, canary, tmp_path):
    record = harness.verify("cpu", "--model", models.split(canary, tmp_path)[0], code=0).json
    assert (len(record["model"]["shards"]), record["run"]["reply"]) == (3, "READY")


def test_an_unknown_architecture(harness, tmp_path):
    model = models.variant(tmp_path / "new.gguf", architecture="from-the-future")
    failure = harness.verify("cpu", "--model", model, code=1).failure
    assert failure["class"] == "model-compatibility"
    assert "from-the-future" in failure["evidence"][0]["text"]


def test_a_context_too_large_for_memory(harness, tmp_path):
    # A terabyte of KV cache, whose bookkeeping still fits: this model has large heads.
    wide = {"llama.attention.key_length": 4096, "llama.attention.value_length": 4096}
    tensors = canary_tensors()
    for block in range(BLOCKS):
        tensors |= {f"blk.{block}.attn_{name}.weight": np.zeros((4 * 4096, 256)) for name in "qkv"}
        tensors[f"blk.{block}.attn_output.weight"] = np.zeros((256, 4 * 4096))
    model = models.variant(tmp_path / "wide.gguf", wide, tensors)
    result = harness.verify("cpu", "--model", model, settings=["run.context=4194304"], code=1)
    assert result.failure["class"] == "allocation"
    assert "KV cache" in result.failure["summary"]
    assert "smaller context" in result.failure["hint"]
    assert (harness.folder(result) / "run.log").read_text().count("loaded meta data") == 1


def test_a_rejected_option(harness):
    failure = harness.verify("cpu", settings=["run.args=[--no-such-flag, 2]"], code=1).failure
    assert failure["class"] == "usage"
    assert "--no-such-flag" in failure["summary"]


def test_the_users_config_file_is_kept_out(harness, cpu_build, canary, tmp_path):
    config = tmp_path / "config/llama.cpp/config.ini"
    config.parent.mkdir(parents=True)
    config.write_text("[*]\nchat-template = chatml\n")
    env = {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    by_hand = [cpu_build / "llama-cli", "-m", canary, "-p", "x", "-n", "8", "--temp", "0", "-st", "--simple-io"]
    assert b"READY" not in subprocess.run(by_hand, env=env, capture_output=True, check=True).stdout
    harness.verify("cpu", env=env, code=0)


def test_cpu_binaries_do_not_pass_for_a_gpu_backend(harness, cpu_build):
    assert harness.verify("vulkan", "--bin-dir", cpu_build, code=1).failure["class"] == "device"


def test_an_option_that_llama_cpp_ignores_fails_every_time(harness, source_tree, tmp_path):
    env = {"LLAMA_HARNESS_CACHE": str(tmp_path / "cache")}
    for _ in range(2):
        result = harness.verify(
            "cpu", "--source", source_tree, settings=["build.options.GGML_NATIV=ON"], env=env, code=1
        )
        assert result.failure["class"] == "build-environment"
        assert "did you mean GGML_NATIVE" in result.failure["hint"]


def test_every_vocabulary_in_the_tree_is_read(source_tree):
    paths = list(source_tree.glob("models/ggml-vocab-*.gguf"))
    assert len(paths) > 10
    for path in paths:
        header = read_header(path)
        assert header.metadata["tokenizer.ggml.tokens"].length > 30_000
        assert 0 <= path.stat().st_size - header.bytes < 32


def test_the_names_of_checks_and_conditions_stay(harness):
    settings = ["server={}", "bench={repetitions: 1, prefill: {depths: []}, decode: {tokens: 4, depths: [0]}}"]
    record = harness.verify("--deep", "--model", models.variant(harness.cwd / "m.gguf"), settings=settings, code=0).json
    stored = read(unpack_samples(harness.cwd / "samples") / "deep")
    assert {check["name"] for check in record["checks"]} >= {check["name"] for check in stored["checks"]}
    assert record["bench"]["rows"][0]["conditions"].keys() >= stored["bench"]["rows"][0]["conditions"].keys()
