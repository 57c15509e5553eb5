"""Each kind of model on real llama.cpp, with generated weights."""

import json

import pytest

from tests.records.test_audit_derives_every_check import assert_each_loss_is_found
from tests.support import model_kinds, models
from tests.support.servers import llama_server

pytestmark = pytest.mark.real

SERVED = {"embedding": model_kinds.embedding, "rerank": model_kinds.rerank, "completion": model_kinds.completion}
KINDS = SERVED | {"encoder-decoder": model_kinds.encoder_decoder}


def statuses(result):
    return {check["name"]: check["status"] for check in result.json["checks"]}


@pytest.mark.parametrize("workload", KINDS)
def test_the_workload_is_chosen_from_the_file(harness, cpu_build, tmp_path, workload):
    result = harness.verify("cpu", "--model", KINDS[workload](tmp_path / "m.gguf"), code=0)
    assert (result.json["workload"], harness.audit(result)) == (workload, ("sound", "pass"))


def test_a_model_without_a_kv_cache_is_fully_offloaded(harness, vulkan_build, tmp_path):
    assert_offload_is_told(harness, model_kinds.embedding(tmp_path / "m.gguf"))


def assert_offload_is_told(harness, model):
    assert harness.verify("vulkan-software", "--model", model, code=0).json["offload"]["placement"] == "full"
    fallback = harness.verify("vulkan-software", "--model", model, settings=["run.args=[-dev, none]"], code=1)
    assert fallback.failure["class"] == "placement"


@pytest.mark.parametrize("workload", KINDS)
def test_each_workload_is_measured(harness, cpu_build, tmp_path, workload):
    tests = "--set=bench={prefill: {tokens: 16}, decode: {tokens: 4, depths: [0]}, repetitions: 2}"
    result = harness("bench", "--model", KINDS[workload](tmp_path / "m.gguf"), tests, "--json", code=0)
    timed = {"completion": ["prefill", "decode"], "encoder-decoder": ["decode"]}.get(workload, ["prefill"])
    assert [row["test"] for row in result.json["bench"]["rows"]] == timed


@pytest.mark.parametrize(
    ("workload", "flags"), [("embedding", ["--embeddings"]), ("rerank", ["--reranking"]), ("completion", [])]
)
def test_a_running_server_of_each_kind(harness, cpu_build, tmp_path, workload, flags):
    model, log = SERVED[workload](tmp_path / "m.gguf"), tmp_path / "server.log"
    with llama_server(cpu_build, model, log, *flags) as url:
        result = harness("check-server", url, "--model", model, "--log", log, "--expect=none", "--json", code=0)
    assert statuses(result)[f"server.{workload}"] == "pass"
    assert_each_loss_is_found(harness.folder(result), [f"server.{workload}.observed.json"])


def test_a_diffusion_model_is_refused_and_not_called_broken(harness, cpu_build, tmp_path):
    result = harness("verify", "--model", models.variant(tmp_path / "m.gguf", architecture="dream"), code=2)
    assert "a diffusion model" in result.stdout + result.stderr


@pytest.fixture
def seeing(tmp_path):
    return ["--model", model_kinds.random_llama(tmp_path / "m.gguf"), "--set=model.projector=mmproj.gguf"]


def test_the_outputs_must_depend_on_the_image(harness, cpu_build, seeing, tmp_path):
    models.projector(whole := tmp_path / "mmproj.gguf")
    result = harness.verify("cpu", *seeing, code=0)
    assert (result.json["workload"], statuses(result)["vision"]) == ("vision", "pass")
    assert_each_loss_is_found(harness.folder(result), ["run.observed.json"])
    models.with_zeroed(whole.rename(tmp_path / "whole.gguf"), whole, "v.patch_embd.weight")
    assert "do not depend on the image" in harness.verify("cpu", *seeing, code=1).failure["summary"]


def test_a_projector_on_the_cpu_fails_a_full_expectation(harness, vulkan_build, seeing, tmp_path):
    models.projector(tmp_path / "mmproj.gguf")
    (projector,) = harness.verify("vulkan-software", *seeing, code=0).json["extra_models"]
    assert projector["offload"]["placement"] == "full"
    failure = harness.verify("vulkan-software", *seeing, settings=["run.args=[--no-mmproj-offload]"], code=1).failure
    assert (failure["class"], "the projector" in failure["summary"]) == ("placement", True)


@pytest.fixture
def beside(canary, tmp_path):
    extras = {
        "draft": str(models.variant(tmp_path / "draft.gguf")),
        "adapters": [{"path": str(model_kinds.adapter(tmp_path / "lora.gguf")), "scale": 0.5}],
        "control_vectors": [str(model_kinds.control_vector(tmp_path / "vector.gguf"))],
    }
    return [f"model.{key}={json.dumps(value)}" for key, value in extras.items()]


def test_a_draft_an_adapter_and_a_control_vector_are_hashed_and_placed(harness, cpu_build, beside):
    result = harness.verify("cpu", settings=[*beside, "server={}"], code=0)
    found = {each["role"]: (each["scale"], each["offload"]) for each in result.json["extra_models"]}
    assert (found["draft"][1]["placement"], found["adapter"][0], found["control vector"][0]) == ("none", 0.5, 1)
    assert harness.audit(result) == ("sound", "pass")


def test_an_adapter_is_known_by_a_link_too(harness, cpu_build, tmp_path):
    (link := tmp_path / "link.gguf").symlink_to(model_kinds.adapter(tmp_path / "lora.gguf"))
    result = harness.verify("cpu", settings=[f"model.adapters=[{link}]"], code=0)
    assert [(each["role"], each["offload"]["placement"]) for each in result.json["extra_models"]] == [
        ("adapter", "none")
    ]


def test_a_draft_on_the_cpu_fails_a_full_expectation(harness, vulkan_build, beside):
    harness.verify("vulkan-software", settings=beside, code=0)
    failure = harness.verify("vulkan-software", settings=[*beside, "run.args=[-devd, none]"], code=1).failure
    assert (failure["class"], "the draft" in failure["summary"]) == ("placement", True)


def test_a_server_must_apply_the_recipes_scales_and_control_vectors(harness, cpu_build, canary, beside, tmp_path):
    def failure_with(*flags):
        with llama_server(cpu_build, canary, tmp_path / "server.log", *flags) as url:
            return harness("check-server", url, "--no-placement", f"--set={beside[1]}", "--json").failure

    copy = model_kinds.adapter(tmp_path / "copy.gguf")
    assert failure_with("--lora-scaled", f"{copy}:0.5") is None
    assert "at scale 1" in failure_with("--lora", copy)["summary"]
    steered = failure_with("--lora-scaled", f"{copy}:0.5", "--control-vector", tmp_path / "vector.gguf")
    assert "control vector" in steered["summary"]
