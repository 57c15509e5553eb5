"""Repositories, through the real huggingface_hub and a stand-in hub."""

import hashlib
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import HarnessError, load_recipe
from harness.models.hub import choose_files
from harness.schema.recipe import ModelSettings
from harness.system import cache
from tests.support import hub as stand_in
from tests.support import models
from tests.support.weights import ADAPTER, MODEL, Maker, StandIns, under

NAME = f"hf:{stand_in.REPOSITORY}"
TOKEN = "hf_aStandInTokenThatOpensNothing"


def forget_huggingface_hub():
    for name in [name for name in sys.modules if name.partition(".")[0] == "huggingface_hub"]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """huggingface_hub reads its settings when it is imported, so it is imported afresh under ours."""
    home = tmp_path_factory.mktemp("hf")
    with stand_in.serving() as hub, pytest.MonkeyPatch.context() as patch:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_HUB_CACHE": home / "hub", "no_proxy": "127.0.0.1"}
        settings |= {"HF_TOKEN_PATH": home / "token", "HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_TELEMETRY": 1}
        for name, value in settings.items():
            patch.setenv(name, str(value))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            patch.delenv(name, raising=False)
        forget_huggingface_hub()
        hub.home = home
        yield hub
        forget_huggingface_hub()


@pytest.fixture
def hub(server):
    server.reset()
    shutil.rmtree(server.home, ignore_errors=True)
    server.home.mkdir()
    return server


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return StandIns(tmp_path_factory.mktemp("stand-ins"))


@pytest.fixture
def make(stand_ins, hub, tmp_path, monkeypatch):
    return Maker(stand_ins, tmp_path, monkeypatch)


def test_safetensors_are_fetched_without_code_and_a_commit_needs_no_second_request(hub, make):
    wanted = MODEL | {"additional_chat_templates/tools.jinja": b"x"}
    unwanted = dict.fromkeys(["tokenization.py", "pytorch_model.bin", "consolidated.safetensors", "a.gguf"], b"x")
    commit = hub.push(wanted | unwanted | under("checkpoint-1", MODEL))
    first = make(NAME)
    download, convert = first.lineage
    assert (download.repository, download.revision) == (stand_in.REPOSITORY, commit)
    assert download.outputs == convert.inputs == {k: hashlib.sha256(v).hexdigest() for k, v in wanted.items()}
    assert sorted(hub.downloads) == make.calls[0]["files"] == sorted(wanted)
    hub.requests.clear()
    assert make(f"{NAME}@{commit}") == first
    assert (hub.requests, make.tools) == ([], ["convert"])


def test_a_gguf_repository_is_not_converted_and_a_branch_is_followed(hub, make, canary, tmp_path):
    files = {"m-Q8_0.gguf": canary.read_bytes(), "m-Q4_K_M.gguf": make.stand_ins.q4.read_bytes()}
    hub.push(files)
    identity = make(NAME, "model.quantize=Q4_K_M")
    assert ([step.step for step in identity.lineage], identity.quantization) == (["download"], "Q4_K_M")
    assert (hub.downloads, make.tools) == (["m-Q4_K_M.gguf"], [])
    theirs = models.variant(tmp_path / "new.gguf", {"general.file_type": 15, "general.quantized_by": "someone"}, {})
    moved = hub.push(files | {"m-Q4_K_M.gguf": theirs.read_bytes()})
    identity = make(NAME, "model.quantize=Q4_K_M")
    assert (identity.lineage[0].revision, identity.declared["general.quantized_by"]) == (moved, "someone")


def test_a_split_gguf_in_a_subfolder(hub, make, canary, tmp_path):
    shards = models.split(canary, tmp_path)
    hub.push({f"q8/{path.name}": path.read_bytes() for path in shards} | {"other.gguf": b""})
    assert [shard.filename for shard in make(f"{NAME}/q8/{shards[0].name}").shards] == [path.name for path in shards]


def test_an_original_on_the_hub_is_downloaded_with_its_weights(hub, make, canary):
    hub.push(MODEL | {"tokenizer.json": b'{"shift": 1}'})
    assert make.error(canary, f"model.original={NAME}").class_ == "output"
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_changed_file_in_the_hubs_cache_is_not_called_the_repositorys(hub, make, name):
    hub.push(MODEL)
    import huggingface_hub

    with open(huggingface_hub.hf_hub_download(stand_in.REPOSITORY, name), "r+b") as file:  # noqa: PTH123
        file.seek(-2, 2)
        file.write(b"1")
    error = make.error(NAME)
    assert (error.class_, make.tools) == ("model-file", [])
    assert f"the copy of {name} is not the one" in error.summary


def test_what_cannot_work_is_refused_before_a_download(hub, make, monkeypatch):
    hub.push(ADAPTER)
    assert "LoRA adapter without its base" in make.error(NAME).summary
    assert "answers 404 for org/model at v9" in make.error(f"{NAME}@v9").summary
    hub.push(MODEL)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    error = make.error(NAME)
    assert (error.exit_code, hub.downloads) == (3, [])
    assert "HF_HOME" in error.hint


@pytest.mark.parametrize("accepted", [True, False])
def test_the_token_reaches_the_hub_and_nothing_else(hub, make, harness, tmp_path, accepted):
    hub.push(MODEL | {"tokenizer.json": b'{"shift": 1}'})
    hub.token = TOKEN if accepted else "another"
    # A record hides the secrets of the environment. A token in the login file has no such second guard.
    (hub.home / "token").write_text(TOKEN)
    result = harness.verify("--model", NAME, *make.flags, env={"HF_TOKEN": TOKEN} if accepted else {}, code=1)
    if accepted:
        assert [step["step"] for step in result.json["model"]["lineage"]] == ["download", "convert"]
    else:
        assert "answers 401" in result.failure["summary"]
        assert "HF_TOKEN" in result.failure["hint"]
    kept = [path for folder in (tmp_path / "logs", cache.root()) for path in folder.rglob("*") if path.is_file()]
    assert [path for path in (*kept, make.log) if TOKEN.encode() in path.read_bytes()] == []
    assert TOKEN not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("names", "settings", "chosen"),
    [
        (["m.gguf", "mmproj-m.gguf", "README.md"], {}, ["m.gguf"]),
        (["m.F16.gguf", "m.BF16.gguf"], {"quantize": "F16"}, ["m.F16.gguf"]),
        (["q4_k_m.gguf", "q8_0.gguf"], {"quantize": "Q4_K_M"}, ["q4_k_m.gguf"]),
        (["m-f16.gguf"], {"quantize": "Q4_K_M"}, ["m-f16.gguf"]),
        ([*MODEL, "m.gguf"], {"file": "m.gguf"}, ["m.gguf"]),
    ],
)
def test_which_gguf_is_taken(names, settings, chosen):
    assert choose_files(names, ModelSettings(hf="a/b", **settings), "model") == chosen


@pytest.mark.parametrize("settings", [{}, {"quantize": "Q2_K"}, {"file": "c.gguf"}])
def test_no_gguf_is_guessed(settings):
    with pytest.raises(HarnessError) as caught:
        choose_files(["a.gguf", "b.gguf"], ModelSettings(hf="a/b", **settings), "model")
    assert "a.gguf, b.gguf" in caught.value.hint


def test_a_gguf_given_to_a_recipe_with_weights_is_held_to_them():
    own, other = load_recipe("smollm2").model, load_recipe("smollm2", model="mine.gguf").model
    assert (other.hf, other.original) == (None, f"hf:{own.hf}@{own.revision}")
    named = load_recipe(model="hf:a/b@v1/q8/m.gguf").model
    assert (named.path, named.hf, named.revision, named.file) == (None, "a/b", "v1", "q8/m.gguf")


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_and_is_no_fault_of_the_model(hub, make, canary, status):
    hub.push({"m.gguf": canary.read_bytes()})
    hub.refusals = [status] * 20
    error = make.error(NAME)
    assert (error.exit_code, "again later" in error.hint, len(hub.requests)) == (3, True, 6)
    hub.refusals = [status, status, None, status]
    assert make(NAME).filename == "m.gguf"


@pytest.fixture
def go_offline(hub, monkeypatch):
    import huggingface_hub

    def switch(is_offline=True):
        hub.requests.clear()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)

    return switch


def test_offline_a_branch_is_where_it_was_last_seen(hub, make, canary, go_offline):
    hub.push({"m.gguf": canary.read_bytes()})
    online = make(NAME)
    go_offline()
    assert (make(NAME), hub.requests) == (online, [])
    assert "cache lacks org/model at v9" in make.error(f"{NAME}@v9").summary


def test_offline_the_hubs_own_cache_is_used_and_not_taken_for_the_whole_repository(hub, make, go_offline):
    import huggingface_hub

    hub.push(MODEL | {"chat_template.jinja": b"x"})
    paths = {name: huggingface_hub.hf_hub_download(stand_in.REPOSITORY, name) for name in MODEL}
    go_offline()
    assert (sorted(make(NAME).lineage[0].outputs), hub.requests) == (sorted(MODEL), [])
    go_offline(False)
    assert "chat_template.jinja" in make(NAME).lineage[0].outputs
    go_offline()
    Path(paths["tokenizer.json"]).write_text("{}")
    assert "the copy of tokenizer.json is not" in make.error(NAME).summary
