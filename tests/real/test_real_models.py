"""Models from the hub, of each kind, against their original weights; and the slower cases of generated models."""

import json
import shutil

import numpy as np
import pytest

from harness import load_recipe
from harness.models.header import read_header
from tests.real.test_workloads import KINDS, assert_offload_is_told
from tests.support.command import ROOT

pytestmark = pytest.mark.long

SMOLLM2 = "hf:{0.hf}@{0.revision}".format(load_recipe("smollm2").model)
MODELS = {
    "embedding": ("sentence-transformers/all-MiniLM-L6-v2", "[korean]"),
    "rerank": ("cross-encoder/ms-marco-MiniLM-L6-v2", "[cjk]"),
    "completion": ("distilbert/distilgpt2", "[]"),
    "encoder-decoder": ("google/flan-t5-small", "[whitespace, added-tokens]"),
    "vision": ("HuggingFaceTB/SmolVLM-256M-Instruct", "[]"),
}


@pytest.mark.parametrize("workload", MODELS)
def test_a_model_computes_what_its_original_does(harness, cpu_build, workload):
    name, probes = MODELS[workload]
    result = harness.verify(
        "cpu", "--deep", "--model", f"hf:{name}", settings=[f"model.accept_probes={probes}"], code=0
    )
    assert (result.json["workload"], result.check("outputs")["status"]) == (workload, "confirmed")


@pytest.mark.parametrize("workload", ["rerank", "completion", "encoder-decoder"])
def test_each_workload_is_fully_offloaded(harness, vulkan_build, tmp_path, workload):
    assert_offload_is_told(harness, KINDS[workload](tmp_path / "m.gguf"))


def made(harness, name, quantization):
    harness("model", name, "--quantize", quantization, "--output", "m.gguf", code=0)
    return harness.cwd / "m.gguf"


@pytest.mark.parametrize("quantization", ["Q2_K", "Q3_K_M", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16"])
def test_a_healthy_quantization_passes_and_a_megabyte_of_zeroes_fails(harness, cpu_build, quantization):
    path, original = made(harness, SMOLLM2, quantization), [f"model.original={SMOLLM2}"]
    result = harness.verify("cpu", "--deep", "--model", path, settings=original, code=0)
    assert result.check("outputs")["status"] == "confirmed"
    with shutil.copy(path, path.with_name("zeroed.gguf")).open("r+b") as file:
        file.seek(read_header(path).tensors[100].offset)
        file.write(bytes(10**6))
    result = harness.verify("cpu", "--model", "zeroed.gguf", settings=original, code=1)
    assert result.check("weights")["status"] == "fail"


def test_several_types_with_a_matrix_from_a_text(harness, cpu_build, tmp_path):
    (tmp_path / "text").write_text((ROOT / "docs/how-to/check-a-server.md").read_text())
    flags = ["--quantize=IQ4_XS,Q8_0", "--set=model.imatrix=text", "--json"]
    found = harness("model", SMOLLM2, *flags, code=0).json["models"]
    assert [(each["quantization"], each["lineage"][-2]["step"]) for each in found] == [
        ("IQ4_XS", "imatrix"),
        ("Q8_0", "imatrix"),
    ]


def test_the_base_model_is_not_its_fine_tune(harness, cpu_build):
    path = made(harness, "hf:HuggingFaceTB/SmolLM2-135M", "Q8_0")
    result = harness.verify("cpu", "--model", path, settings=[f"model.original={SMOLLM2}"], code=1)
    assert "other weights" in result.failure["hint"]


def write_peft(folder, size):
    """An adapter for SmolLM2's last layer, as PEFT saves one. Its weights are noise of this size."""
    from safetensors.numpy import save_file  # it is installed with the converter

    noise, name = np.random.default_rng(0), "base_model.model.model.layers.29.mlp.down_proj.lora_{}.weight"
    shapes = {"A": (4, 1536), "B": (576, 4)}
    tensors = {name.format(part): noise.normal(0, size, shape).astype(np.float32) for part, shape in shapes.items()}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["down_proj"]}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("size", "answers"), [(0.001, True), (10, False)])
def test_a_peft_folder_is_converted_and_applied(harness, cpu_build, tmp_path, size, answers):
    settings = [f"model.adapters=[{write_peft(tmp_path / 'lora', size)}]", "server=null"]
    result = harness.verify("smollm2", settings=settings, code=0 if answers else 1)
    assert [each["role"] for each in result.json["extra_models"]] == ["adapter"]
    assert answers or result.failure["class"] == "output"
    assert harness.audit(result) == ("sound", result.json["verdict"])
