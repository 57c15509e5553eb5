"""From folders and archives to a GGUF, with stand-ins for the converter and llama.cpp's tools."""

import hashlib
import json
import shutil
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import harness as api
from harness.features.originals.checks.tokenizer import overridden_key
from harness.models import convert, derived
from harness.models.derived import remembered
from harness.models.safetensors_folder import model_folder
from harness.schema.model import PROBES, Shard
from harness.system import cache, files
from tests.support.weights import ADAPTER, MODEL, Maker, StandIns, safetensors, under, write_folder, write_tar

Q4 = "model.quantize=Q4_K_M"
PACKED = under("model", MODEL)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return StandIns(tmp_path_factory.mktemp("stand-ins"))


@pytest.fixture
def make(stand_ins, tmp_path, monkeypatch):
    return Maker(stand_ins, tmp_path, monkeypatch)


@pytest.fixture
def weights(tmp_path):
    return write_folder(tmp_path / "tuned")


def derived_files():
    return [path for path in cache.folder("derived").rglob("*") if path.is_file()]


def state_of(folder):
    return {path: files.signature(path) for path in (folder, *folder.rglob("*"))}


def test_lineage_is_a_chain_the_users_files_are_only_read_and_a_second_run_makes_nothing(make, weights, tmp_path):
    write_folder(weights, {"tokenization_own.py": b"", "training_args.bin": b"", "._model.safetensors": b""})
    before = state_of(weights)
    identity = make(weights, Q4)
    converted, quantized = identity.lineage
    assert converted.inputs == {name: hashlib.sha256(data).hexdigest() for name, data in MODEL.items()}
    assert (converted.tool, converted.commit) == ("convert_hf_to_gguf.py", make.stand_ins.project.head)
    assert "torch" in converted.packages
    assert quantized.inputs == converted.outputs == {"tuned-F16.gguf": files.sha256(make.stand_ins.f16)}
    assert quantized.tool_files == {"llama-quantize": files.sha256(make.stand_ins.bin / "llama-quantize")}
    assert quantized.outputs == {"tuned-Q4_K_M.gguf": files.sha256(make.stand_ins.q4)}
    assert (make.calls[0]["files"], make.calls[0]["env"]["HF_HUB_OFFLINE"]) == (sorted(MODEL), "1")

    copy = make(weights, Q4, output=tmp_path / "out.gguf")
    assert (copy.lineage, files.sha256(tmp_path / "out.gguf")) == (identity.lineage, identity.sha256)
    assert (make.tools, state_of(weights)) == (["convert", "quantize"], before)


def test_a_conversion_is_reused_only_on_proof(make, weights):
    first = make(weights)
    with Path(first.path).open("ab") as file:
        file.write(b"x")
    assert make(weights) == first
    (weights / "model.safetensors").write_bytes(safetensors(b"retuned!"))
    assert make(weights).path != first.path
    assert make.tools == ["convert"] * 3


def upgrade(name, folder, monkeypatch):
    write_folder(folder / name, {f"{name}-1.dist-info/METADATA": f"Name: {name}\nVersion: 1\n".encode()})
    monkeypatch.syspath_prepend(folder / name)


@pytest.mark.parametrize("package", ["transformers", "tokenizers"])
def test_a_model_is_converted_again_with_another_package(make, weights, tmp_path, monkeypatch, package):
    make(weights)
    upgrade(package, tmp_path, monkeypatch)
    assert [make(weights).lineage[0].packages[package] for _ in range(2)] == ["1", "1"]
    assert make.tools == ["convert"] * 2


def test_a_host_without_the_converter_reuses_a_conversion(make, weights, monkeypatch):
    first = make(weights)
    monkeypatch.setattr(derived, "installed_packages", lambda: {"numpy": "1"})  # the harness itself needs numpy
    assert (make(weights), make.tools) == (first, ["convert"])


@pytest.mark.parametrize("package", ["transformers", "gguf"])
def test_a_remembered_result_is_computed_again_with_another_package(make, tmp_path, monkeypatch, package):
    def result(fresh):
        return remembered(Shard, "inputs", [], lambda: Shard(filename=fresh, bytes=0, sha256="")).filename

    assert [result("first"), result("second")] == ["first", "first"]
    upgrade(package, tmp_path, monkeypatch)
    assert [result("third"), result("fourth")] == ["third", "third"]


def test_a_model_tar_through_the_command_and_clean(make, harness, tmp_path):
    members = {
        **PACKED,
        **under("model-adapter", ADAPTER),
        "model/additional_chat_templates/tools.jinja": (tarfile.SYMTYPE, "../../tools.jinja"),
        "tools.jinja": b"x",
        "README.md": b"x",
        "model/README.md": (tarfile.LNKTYPE, "README.md"),
        "model_client.py": b"raise SystemExit('never run')",
    }
    path = write_tar(tmp_path / "model.tar", members)
    before = files.signature(path)
    identity = harness("model", path, "--quantize", "q4_k_m", *make.flags, "--json", code=0).json
    assert [step["step"] for step in identity["lineage"]] == ["unpack", "convert", "quantize"]
    assert identity["lineage"][0]["inputs"] == {"model.tar": files.sha256(path)}
    assert make.calls[0]["files"] == sorted([*MODEL, "README.md", "additional_chat_templates/tools.jinja"])
    assert not any(path.is_symlink() for path in derived_files())

    Path(identity["path"]).with_name("notes.txt").write_text("mine")
    assert [entry["kind"] for entry in harness("clean", "--all", "--json", code=0).json["entries"]] == ["source"]
    with cache.using(next(cache.folder("derived").glob("convert-*"))):
        entries = harness("clean", "unpack", "convert", "quantize", "--json", code=1).json["entries"]
    states = {entry["model"]: entry["state"] for entry in entries}
    assert states == {"model.tar": "removed", "model-F16.gguf": "in use", "model-Q4_K_M.gguf": "removed"}
    assert sorted(path.name for path in derived_files()) == ["model-F16.gguf", "notes.txt", "step.json"]
    assert files.signature(path) == before


@pytest.mark.parametrize(
    "members",
    [
        {"../outside": b"x"},
        {"model/../../outside": b"x"},
        {"OUTSIDE": b"x"},
        {"model/link": (tarfile.SYMTYPE, "OUTSIDE")},
        {"model/link": (tarfile.SYMTYPE, "../../outside")},
        {"model/link": (tarfile.SYMTYPE, "/model/config.json")},
        {"model/link": (tarfile.LNKTYPE, "../outside")},
        {"up": (tarfile.SYMTYPE, ".."), "up/outside": b"x"},
        {"a": (tarfile.SYMTYPE, "b"), "b": (tarfile.SYMTYPE, "a")},
        {"a/b/c/link": (tarfile.SYMTYPE, "../lost"), "a/lost": b"another file"},
        {"pipe": (tarfile.FIFOTYPE, "")},
    ],
    ids=str,
)
def test_an_archive_that_leads_outside_is_refused_whole(make, tmp_path, members):
    outside = tmp_path / "outside"
    outside.write_text("mine")
    members = {
        name.replace("OUTSIDE", str(outside)): (tarfile.SYMTYPE, str(outside)) if each[-1] == "OUTSIDE" else each
        for name, each in members.items()
    }
    error = make.error(write_tar(tmp_path / "model.tar", PACKED | members))
    assert (error.class_, derived_files(), outside.read_text()) == ("model-file", [], "mine")
    assert "is refused" in error.summary


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    ("mode", "harm"),
    [
        ("w", lambda data: data[:1600]),
        ("w", lambda data: data[:3072]),
        ("w", lambda data: flipped(data, 3072)),
        ("w:gz", lambda data: flipped(data, -6)),
        ("w:bz2", lambda data: flipped(data, -20)),
        ("w:xz", lambda data: flipped(data, -20)),
    ],
    ids=["cut in a file", "cut between files", "header", "gzip", "bzip2", "xz"],
)
def test_a_damaged_archive_does_not_pass_for_a_smaller_one(make, tmp_path, mode, harm):
    path = write_tar(tmp_path / "model.tar", PACKED | {"model/chat_template.jinja": b"x"}, mode)
    path.write_bytes(harm(path.read_bytes()))
    assert "model.tar is refused" in make.error(path).summary


@pytest.mark.parametrize(
    ("names", "folder"),
    [
        ([*PACKED, "config.json"], "model"),
        ([*under("run/model", MODEL), *under("run/base", MODEL)], "run/model"),
        ([*MODEL, *under("checkpoint-1", MODEL), *under("checkpoint-2", MODEL)], "."),
        ([*under("model", ADAPTER), *under("base", MODEL)], "model"),
        (["tokens/tokenizer.json"], "tokens"),
    ],
)
def test_where_the_model_is(names, folder):
    assert model_folder(names, "here") == Path(folder)


def index(*shards):
    return {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(shards))}).encode()}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (dict.fromkeys(MODEL) | ADAPTER, "is a LoRA adapter without its base model"),
        (ADAPTER, "beside weights that may not include it"),
        ({"model.safetensors": None, "pytorch_model.bin": b""}, "has no safetensors file"),
        ({"model.safetensors": None, "weights.safetensors": safetensors()}, "but no model.safetensors"),
        ({"model.safetensors": None, "m.gguf": b""}, "holds GGUF files"),
        ({"model_old.safetensors": safetensors()}, "several sets of weights"),
        (index("model-1-of-1.safetensors"), "and an index of other files"),
        (index("model.safetensors", "model-2.safetensors"), "lacks model-2.safetensors"),
        (index(), "lists no tensors"),
        ({"model.safetensors": safetensors()[:-1]}, "is truncated"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
        ({"model.safetensors": b""}, "is damaged"),
        ({"config.json": b"{"}, "is damaged"),
        ({"config.json": None}, "has no config.json"),
        ({"tokenizer.json": None}, "has no tokenizer"),
    ],
)
def test_what_is_no_whole_model_is_named_before_any_conversion(make, tmp_path, changes, said):
    contents = {name: data for name, data in (MODEL | changes).items() if data is not None}
    for path in (write_folder(tmp_path / "tuned", contents), write_tar(tmp_path / "m.tar", under("model", contents))):
        error = make.error(path)
        assert (error.class_, make.tools) == ("model-file", [])
        assert said in error.summary


def test_one_of_several_checkpoints_is_not_guessed(make, tmp_path):
    path = write_tar(tmp_path / "m.tar", under("step-1", MODEL) | under("step-2", MODEL))
    assert "several models: step-1, step-2" in make.error(path).summary


def test_a_template_that_is_a_broken_link_is_not_passed_over(make, weights):
    (weights / "chat_template.jinja").symlink_to("../blobs/gone")
    assert "chat_template.jinja is a link to nothing" in make.error(weights).summary


def test_safetensors_given_as_a_gguf(make, weights):
    error = make.error((weights / "model.safetensors").rename(weights / "model.gguf"))
    assert "is a safetensors file, not a GGUF" in error.summary
    assert "Give the folder" in error.hint


@pytest.mark.parametrize(
    ("script", "class_", "said"),
    [
        ("sys.exit('ERROR:hf-to-gguf:Model New is not supported')", "model-compatibility", "Model New"),
        ("import a_package_that_is_missing", None, "a_package_that_is_missing"),
        ("raise OSError(28, 'No space left on device')", None, "No space left"),
        ("os.kill(os.getpid(), 9)", "allocation", "lack of memory"),
        ("output.write_bytes(b'GGUF\\3' + bytes(19))", "model-file", "wrote no tensors"),
        ("os.truncate(output, output.stat().st_size - 100)", "model-file", "is truncated"),
        ("(folder / 'tokenizer.json').write_text('{}')", "model-file", "changed during the conversion"),
    ],
)
def test_a_conversion_that_goes_wrong_leaves_nothing(make, weights, script, class_, said):
    (weights / "config.json").write_text(json.dumps({"script": script}))
    error = make.error(weights)
    assert (getattr(error, "class_", None), error.exit_code, derived_files()) == (class_, 1 if class_ else 3, [])
    assert said in error.summary
    assert Path(error.hint.rpartition("The logs are in ")[2].rstrip("."), "convert.log").exists()


def test_missing_packages_are_a_prerequisite_that_make_installs(make, weights, tmp_path, monkeypatch):
    for module in (convert, derived):
        monkeypatch.setattr(module, "PACKAGES", ("heavy",))
    monkeypatch.delenv("LLAMA_HARNESS_INSTALL_CONVERTER", raising=False)
    error = make.error(weights)
    assert (error.exit_code, "-m pip install" in error.hint) == (3, True)
    package = write_folder(tmp_path / "heavy-1.dist-info", {"METADATA": b"Name: heavy\nVersion: 1\n"})
    (tmp_path / "site").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])
    monkeypatch.setenv("LLAMA_HARNESS_INSTALL_CONVERTER", f"mv '{package}' '{tmp_path}/site'")
    assert make(weights).lineage[0].packages == {"heavy": "1"}


def test_free_disk_is_checked_before_each_step(make, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
    errors = {
        "unpacking m.tar": make.error(write_tar(tmp_path / "m.tar", PACKED)),
        "the conversion": make.error(weights),
        "quantizing": make.error(make.stand_ins.f16, Q4),
        "the copy": make.error(make.stand_ins.f16, output=tmp_path / "out.gguf"),
    }
    assert {error.summary.partition(" needs ")[0]: error.exit_code for error in errors.values()} == dict.fromkeys(
        errors, 3
    )
    assert (make.tools, derived_files()) == ([], [])


def test_only_floats_are_quantized(make, canary):
    assert make(make.stand_ins.q4, Q4).lineage == ()
    assert "is already Q8_0" in make.error(canary, Q4).summary
    assert [step.step for step in make(make.stand_ins.f16, Q4).lineage] == ["quantize"]
    assert "the recipe wants" in make.error(make.stand_ins.f16, Q4, f"model.sha256={'0' * 64}").summary


def test_output_never_replaces_a_file(make, weights, tmp_path):
    for output in (weights / "config.json", tmp_path / "no folder/out.gguf"):
        assert (make.error(weights, output=output).exit_code, make.tools) == (2, [])


def verify(make, *settings):
    return api.verify(make.recipe(make.stand_ins.q4, *settings), bin_dir=make.stand_ins.bin)


def test_another_tokenizer_fails_with_the_first_text_and_both_lists(make, weights):
    (weights / "tokenizer.json").write_text('{"shift": 1}')
    record = verify(make, f"model.original={weights}")
    found = list(PROBES["accents"].encode())
    wanted = [byte + (byte > 127) for byte in found]
    assert (record.failure.class_, record.checks[-1].name, record.run) == ("output", "tokenizer", None)
    assert record.failure.summary.endswith(f"{PROBES['accents']!r}: {found} in place of {wanted}")


def test_a_tokenizer_that_gives_nothing_is_no_pass(make, weights, canary, tmp_path):
    (weights / "tokenizer.json").write_text('{"shift": null}')
    assert make.error(canary, f"model.original={weights}", output=tmp_path / "out.gguf").exit_code == 4
    assert (tmp_path / "out.gguf").read_bytes() == canary.read_bytes()


def test_an_accepted_probe_may_differ_and_the_record_says_so(make, weights):
    (weights / "tokenizer.json").write_text('{"shift": 1}')
    record = verify(make, f"model.original={weights}", "model.accept_probes=accents")
    assert record.failure.class_ == "output"
    record = verify(make, f"model.original={weights}", f"model.accept_probes=[{', '.join(PROBES)}]")
    (check,) = (each for each in record.checks if each.name == "tokenizer")
    assert (check.status, "accents" in check.detail) == ("pass", True)


def test_a_tokenizer_that_the_run_overrides_is_no_pass(make, weights):
    record = verify(make, f"model.original={weights}", "run.args=[--override-kv, tokenizer.ggml.pre=str:gpt-2]")
    assert next(check.status for check in record.checks if check.name == "tokenizer") == "inconclusive"
    assert overridden_key(["tokenizer.ggml.add_bos_token=bool:false,tokenizer.ggml.eos_token_id=int:2"]) is None


def test_a_ggufs_settings_are_held_to_what_its_original_names(make, canary, tmp_path):
    def error(eos):
        files = {"tokenizer.json": b'{"shift": 0}', "generation_config.json": b'{"eos_token_id": [%d, 7]}' % eos}
        folder = write_folder(tmp_path / f"original-{eos}", files | {"config.json": MODEL["config.json"]})
        return make.error(canary, f"model.original={folder}").summary

    assert "eos_token_id is 2, not 3 or 7" in error(3)
