"""SmolLM2 through the pinned converter and the build's llama-quantize and llama-tokenize."""

import importlib.util
import json
import re
import tarfile
from pathlib import Path

import pytest

from harness import load_recipe
from harness.schema.model import PROBES
from harness.system import files
from tests.support.command import Harness, lacking
from tests.support.weights import write_folder

pytestmark = pytest.mark.real

SMOLLM2 = load_recipe("smollm2").model
NAME = f"hf:{SMOLLM2.hf}@{SMOLLM2.revision}"
WEIGHTS_SHA256 = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c"
PARIS = ["run.prompt=What is the capital of France?", "expect.reply=Paris"]


@pytest.fixture(scope="module")
def identity(cpu_build, tmp_path_factory):
    if not importlib.util.find_spec("torch"):
        lacking("the converter's packages are not installed: make converter")
    return Harness(tmp_path_factory.mktemp("smollm2"))("model", NAME, "--quantize", "Q4_K_M", "--json", code=0).json


@pytest.fixture(scope="module")
def sources(identity):
    from huggingface_hub import hf_hub_download

    names = identity["lineage"][0]["outputs"]
    return {name: Path(hf_hub_download(SMOLLM2.hf, name, revision=SMOLLM2.revision)).resolve() for name in names}


def test_from_the_hub_to_q4_k_m(identity):
    download, convert, quantize = identity["lineage"]
    assert (download["revision"], download["outputs"]["model.safetensors"]) == (SMOLLM2.revision, WEIGHTS_SHA256)
    assert (convert["inputs"], quantize["inputs"]) == (download["outputs"], convert["outputs"])
    assert convert["commit"] == quantize["commit"] == load_recipe().source.commit
    assert list(quantize["outputs"].values()) == [files.sha256(Path(identity["path"]))]
    assert (identity["quantization"], identity["tokenizer"]["pre"]) == ("Q4_K_M", "smollm")


def test_a_second_run_converts_nothing_and_needs_no_network(harness, identity):
    settings = [*PARIS, "model.quantize=Q4_K_M"]
    result = harness.verify("--model", NAME, settings=settings, env={"HF_HUB_OFFLINE": "1"}, code=0)
    assert (result.json["model"], result.check("tokenizer")["status"]) == (identity, "pass")
    assert result.json["files"].keys().isdisjoint({"convert.log", "quantize.log"})


def test_a_model_tar_gives_the_same_bytes(harness, identity, sources, cpu_build, source_tree, tmp_path):
    # The converter writes the folder's name into the file, and the archive's name stands for that.
    path = tmp_path / "SmolLM2-135M-Instruct.tar"
    with tarfile.open(path, "w") as archive:
        for name, source in sources.items():
            archive.add(source, f"model/{name}")
    flags = ["--bin-dir", cpu_build, "--source", source_tree, "--quantize", "Q4_K_M", "--output", "out.gguf", "--json"]
    made = harness("model", path, *flags, env={"LLAMA_HARNESS_CACHE": str(tmp_path / "cache")}, code=0).json
    assert [step["step"] for step in made["lineage"]] == ["unpack", "convert", "quantize"]
    assert made["sha256"] == files.sha256(tmp_path / "out.gguf") == identity["sha256"]


@pytest.mark.parametrize("pre", ["falcon", "jais-2"])
def test_a_changed_pre_tokenizer(harness, identity, tmp_path, pre):
    data = bytearray(Path(identity["path"]).read_bytes())
    at = data.index(b"smollm", data.index(b"tokenizer.ggml.pre"))
    data[at : at + 6] = pre.encode()
    (tmp_path / "changed.gguf").write_bytes(data)
    result = harness.verify("smollm2", "--model", "changed.gguf", code=1)
    assert (result.failure["class"], result.check("tokenizer")["status"]) == ("output", "fail")
    said = re.fullmatch(r"the tokenizer differs .* on (.+): (\[.+\]) in place of (\[.+\])", result.failure["summary"])
    assert said[1] in map(repr, PROBES.values())
    assert json.loads(said[2]) != json.loads(said[3])


def test_an_architecture_that_the_commit_lacks(harness, sources, tmp_path):
    config = json.loads(sources["config.json"].read_text()) | {"architectures": ["NewForCausalLM"]}
    folder = write_folder(tmp_path / "new", {"config.json": json.dumps(config).encode()})
    for name in sources.keys() - {"config.json"}:
        (folder / name).symlink_to(sources[name])
    failure = harness.verify("--model", folder, code=1).failure
    assert (failure["class"], failure["evidence"][0]["file"]) == ("model-compatibility", "convert.log")
    assert "NewForCausalLM" in failure["summary"]
