"""What other programs and stored files rely on."""

import json
from typing import get_args

import pexpect
import pytest

import harness as api
from harness.records import store
from harness.records.json_schemas import generate
from harness.release.cells import cells_of, read_matrix
from harness.reports.text import inert
from harness.schema.record import Kind
from harness.verdicts.audit import audit
from tests.support import models
from tests.support.command import COMMAND, FIXTURES, ROOT
from tests.support.records import read, unpack_samples


def test_the_published_schemas_are_current():
    for name, text in generate().items():
        assert (ROOT / "docs/schemas" / name).read_text() == text, "run `make schemas`"


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("name", ["record-pass.json", "record-fail.json"])
def test_a_record_of_format_1_opens_whole(name):
    path = FIXTURES / "format1" / name
    assert holds(api.load_record(path).model_dump(mode="json"), json.loads(path.read_text()))


def test_each_kind_of_record_of_format_1_opens_whole_and_is_sound(tmp_path):
    records = {path: store.read(path) for path in unpack_samples(tmp_path).glob("*/record.json")}
    assert {each.record.kind for each in records.values()} >= set(get_args(Kind)) - {"watch"}  # added later
    for path, stored in records.items():
        assert holds(stored.record.model_dump(mode="json"), json.loads(path.read_text()))
        assert (path, audit(stored).result) == (path, "sound")


def test_a_signature_and_a_pack_of_format_1_are_accepted(harness, tmp_path):
    unpack_samples(tmp_path)
    harness("audit", "cell", "--trust", "key.pub", code=0)
    built = read(tmp_path / "build")
    taken = harness("build", "cpu", "--pin", built["source"]["commit"], "--bin-dir", "pack.tar.gz", "--json", code=0)
    assert taken.json["build"]["files"] == built["build"]["files"]


def test_a_recipe_and_pin_of_format_1_open_whole():
    recipe = api.load_recipe(FIXTURES / "format1/recipe.yaml")
    assert (recipe.source.tag, recipe.source.from_[1].sdist) == ("v1", "llama-cpp-python==0.3.38")
    assert (recipe.build.options, recipe.build.jobs) == ({"GGML_NATIVE": "OFF"}, 2)
    assert (recipe.run.gpu_layers, recipe.run.args, recipe.expect.min_layers) == (3, ("-t", "2"), 2)


def test_a_matrix_of_format_1_opens_whole():
    matrix = read_matrix(str(FIXTURES / "format1/matrix.yaml"))
    cells = {cell.id.partition("+")[0]: cell for cell in cells_of(matrix, {"master": "a" * 40})}
    assert len(cells) == 6
    assert cells["cuda@master"].recipe.expect.device == "H100"
    assert (matrix.matrix.rules[0].slurm.time, str(matrix.matrix.waivers[0].until)) == ("1:30:00", "2027-01-31")


@pytest.mark.parametrize(("text", "said"), [('{"format": 2}', "newer"), ("{", "not JSON"), ("[]", "not a record")])
def test_what_is_not_a_record(tmp_path, text, said):
    (tmp_path / "record.json").write_text(text)
    with pytest.raises(api.HarnessError, match=said):
        api.load_record(tmp_path)


def test_the_api_returns_a_failure_as_a_record(tmp_path):
    record = api.verify(api.load_recipe("cpu", model="missing.gguf"), logs=tmp_path / "runs")
    assert (record.verdict, record.failure.class_, record.exit_code) == ("fail", "model-file", 1)
    assert api.load_record(tmp_path / "runs" / record.id) == record
    assert all(getattr(api, name) for name in api.__all__)


@pytest.mark.parametrize("args", [["cpuu"], ["--set", "nonsense"], ["--bin-dir", "."], ["--no-such-flag"]])
def test_bad_input_is_exit_2_and_starts_nothing(harness, tmp_path, args):
    harness("verify", *args, code=2)
    assert list(tmp_path.iterdir()) == []


def test_an_error_is_one_json_document_too(harness):
    assert "did you mean 'cpu'" in harness.verify("cpuu", code=2).json["error"]["summary"]


def test_a_place_that_cannot_be_written_is_exit_3(harness, tmp_path):
    (tmp_path / "file").touch()
    harness("verify", "--logs", "file", code=3)
    assert harness.verify(env={"LLAMA_HARNESS_CACHE": "file"}, code=3).json["verdict"] == "inconclusive"


def test_text_from_a_model_stays_text(harness, tmp_path):
    name = "\x1b]0;title\x07[bold]x\n::error::y ##[error]z"
    shown = harness("model", models.variant(tmp_path / "m.gguf", {"general.name": name}), code=0).stdout
    assert "[bold]x" in shown
    assert not any(part in shown for part in ("\x1b", "::error::", "##["))
    assert inert("std::bad_alloc in vk::Device::allocate") == "std::bad_alloc in vk::Device::allocate"


def test_a_terminal_gets_a_bar_and_ci_plain_lines(harness, project, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    on_terminal = pexpect.run(" ".join([*COMMAND, "build", "cpu", *map(str, project.flags)]), timeout=60)
    assert b"\x1b[?25l" in on_terminal
    assert harness("build", "cpu", *project.flags, code=0).stderr == "Hashing the binaries\n"
