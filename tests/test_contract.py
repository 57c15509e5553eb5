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


@pytest.fixture(scope="module", params=[1, 2, 4, 5], ids="format{}".format)
def evidence_format(request):
    """Each has samples that a release of that format wrote: see tests/support/samples.py."""
    return request.param


@pytest.fixture(scope="module")
def samples(evidence_format, tmp_path_factory):
    return unpack_samples(tmp_path_factory.mktemp("samples"), evidence_format)


@pytest.fixture
def records(samples):
    return {path.parent: read(path.parent) for path in sorted(samples.glob("*/record.json"))}


@pytest.fixture
def files(evidence_format):
    return FIXTURES / f"format{evidence_format}"


@pytest.fixture
def loaded(files):
    """What the release's own loader made of its recipes, pin and matrix."""
    return json.loads((files / "loaded.json").read_text().replace("FOLDER", json.dumps(str(files))[1:-1]))


def test_the_samples_have_each_kind_of_record(records, evidence_format):
    added_later = {"watch"} if evidence_format == 1 else set()
    assert {data["kind"] for data in records.values()} == set(get_args(Kind)) - added_later
    assert {data["verdict"] for data in records.values()} == {"pass", "fail", "inconclusive"}
    assert {data.get("evidence_format", 1) for data in records.values()} == {evidence_format}


def test_stored_records_open_whole(records):
    for run, data in records.items():
        assert holds(api.load_record(run).model_dump(mode="json"), data), run.name


def test_stored_records_are_sound(records):
    audits = {run.name: audit(store.read(run)) for run in records}
    assert {name: found.problems for name, found in audits.items() if found.result != "sound"} == {}


def test_a_stored_record_gives_the_recipe_to_repeat_it(records):
    recipes = {run: data["recipe"] for run, data in records.items() if data["recipe"]}
    for run, stored in recipes.items():
        recipe = api.load_recipe(run / "record.json", trust_record=True).model_dump(mode="json")
        # A shipped pin's commit is fetched from that pin's places, and a pack is built again.
        expected = stored | {"source": {"commit": stored["source"]["commit"]}}
        if records[run]["source"]:
            expected["artifact"] = None
        assert holds(recipe, expected), run.name


def test_a_stored_signature_is_trusted(harness, samples):
    assert harness("audit", samples / "cell", "--trust", samples / "key.pub", "--json", code=0).json["signed_by"]
    assert harness("audit", samples / "cpu", "--trust", samples / "key.pub", "--json").json["result"] == "untrusted"


def test_a_stored_pack_is_accepted(harness, samples):
    built, pack = read(samples / "build"), samples / "pack.tar.gz"
    taken = harness("build", "cpu", "--pin", built["source"]["commit"], "--bin-dir", pack, "--json", code=0)
    assert taken.json["build"]["files"] == built["build"]["files"]


def test_stored_recipes_and_pins_open_whole(files, loaded):
    assert set(loaded["recipes"]) == {path.name for path in files.glob("recipe*.yaml")}
    for name, expected in loaded["recipes"].items():
        assert holds(api.load_recipe(files / name).model_dump(mode="json"), expected), name


def test_a_stored_matrix_opens_whole(files, loaded):
    matrix = read_matrix(str(files / "matrix.yaml"))
    cells = {cell.id: cell for cell in cells_of(matrix, {"master": "a" * 40})}
    assert holds(matrix.matrix.model_dump(mode="json"), loaded["matrix"])
    assert list(cells) == loaded["cells"]
    assert cells["cuda@master+canary"].recipe.expect.device == "H100"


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
