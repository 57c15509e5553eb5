from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from harness.records.store import gather
from harness.release.cells import cells_of, read_matrix
from harness.release.decide import Policy, gate
from harness.system import files
from harness.verdicts.audit import audit
from tests.support.records import captured, into_a_pass, read, write

SOFTWARE = "recipes: [vulkan-software]\n"


@pytest.fixture
def run(tmp_path):
    return partial(captured, logs=tmp_path / "logs")


@pytest.fixture
def decide(tmp_path):
    def decide(text):
        (tmp_path / "m.yaml").write_text(text)
        file = read_matrix(str(tmp_path / "m.yaml"))
        hash_of = lambda path: files.sha256(path) if path.is_file() else None  # noqa: E731
        policy = Policy(datetime.now(UTC), timedelta(days=7), file.matrix.waivers, audit, hash_of)
        return gate(cells_of(file, {}), gather([tmp_path / "logs"]), policy)

    return decide


def as_the_cells_own(data):
    """The run that fell back, as if no argument had caused that."""
    data["recipe"]["run"]["args"] = []


def test_the_gate_names_the_gap_and_passes_once_it_is_optional(harness, run, tmp_path):
    (tmp_path / "m.yaml").write_text("recipes: [cpu, vulkan-software, cuda]\n")
    assert "there are no records" in harness("gate", "m.yaml", code=1).stdout
    folder = [run(name) for name in ("cpu", "software")][-1]
    assert "no passing record for cuda@own\n" in harness("gate", "m.yaml", code=1).stdout
    with (tmp_path / "m.yaml").open("a") as file:
        file.write("rules: [{recipe: cuda, required: false}]\n")
    harness("gate", "m.yaml", code=0)
    harness("gate", "m.yaml", "--pin", "v0.7.0", code=1)
    (folder / "run.log").write_text("edited")
    assert "run.log was changed" in harness("gate", "m.yaml", code=1).stdout


def as_a_hardware_cell(data):
    data["recipe"] |= {"name": "vulkan"}
    data["recipe"]["run"]["env"], data["recipe"]["expect"]["device"] = {}, None


@pytest.mark.parametrize(
    ("name", "matrix", "options", "why"),
    [
        ("software", SOFTWARE, {"hours_ago": 8 * 24}, "8.0 days old"),
        ("software", SOFTWARE, {"hours_ago": -48}, "in the future"),
        ("software", SOFTWARE, {"change": lambda d: d.update(kind="build")}, "a build alone"),
        ("software", SOFTWARE, {"change": lambda d: d.update(source=None)}, "unknown source"),
        ("software", SOFTWARE, {"change": lambda d: d.update(verdict="inconclusive", finished=None)}, "unfinished"),
        ("software", SOFTWARE, {"change": lambda d: d["recipe"]["expect"].update(offload="none")}, "weakened"),
        ("software", SOFTWARE, {"change": lambda d: d["recipe"]["expect"].update(device=None)}, "weakened"),
        ("software", SOFTWARE + "rules: [{set: [witnesses.arithmetic=on]}]", {}, "weakened"),
        ("software", SOFTWARE + "rules: [{set: [build.options.GGML_LTO=ON]}]", {}, "another recipe"),
        ("software", SOFTWARE + "models: [other.gguf]", {}, "model.path is canary"),
        ("software", "recipes: [vulkan]", {"change": as_a_hardware_cell}, "software device"),
        ("software", "include: [{recipe: vulkan-software, name: second-box}]", {}, "no record"),
        ("fallback", SOFTWARE, {"change": lambda d: as_the_cells_own(d) or into_a_pass(d)}, "fails its audit"),
    ],
)
def test_what_does_not_count(run, decide, name, matrix, options, why):
    run(name, **options)
    found = decide(matrix)
    assert (found.verdict, why in found.cells[0].reason) == ("fail", True), found.cells[0].reason


def test_a_stricter_run_and_another_folder_count(run, decide):
    def change(data):
        data["recipe"]["expect"]["min_layers"], data["recipe"]["source"]["from"] = 5, ["/elsewhere"]

    run("software", change=change)
    assert decide(SOFTWARE).verdict == "pass"


def test_a_model_is_held_to_its_hash_and_not_its_name(run, decide, tmp_path):
    (tmp_path / "m.gguf").write_text("tuned")
    digest = files.sha256(tmp_path / "m.gguf")

    def change(data):
        data["recipe"]["model"] = {"path": "/theirs/m.gguf"}
        data["model"] |= {"filename": "m.gguf", "sha256": digest, "lineage": []}
        data["recipe"] |= {"name": "cpu"}

    run("served", change=change)
    matrix = "recipes: cpu\nmodels: m.gguf\nrules: [{set: ['run.prompt=What is the capital of France?']}]"
    assert decide(matrix).verdict == "pass"
    (tmp_path / "m.gguf").write_text("tuned again")
    assert "another m.gguf" in decide(matrix).cells[0].reason
    (tmp_path / "m.gguf").unlink()
    assert "no model.sha256" in decide(matrix).cells[0].reason


@pytest.mark.parametrize(("failed_hours_ago", "verdict"), [(3, "pass"), (1, "fail")])
def test_the_newest_attempt_decides_and_both_make_it_flaky(run, decide, failed_hours_ago, verdict):
    run("software", hours_ago=2)
    run("fallback", hours_ago=failed_hours_ago, change=as_the_cells_own)
    found = decide(SOFTWARE)
    assert (found.verdict, found.cells[0].flaky) == (verdict, True)


@pytest.mark.parametrize("harm", ["cut", "removed", "called a build", "called a bench", "dated back", "cut and moved"])
def test_harming_a_later_failure_does_not_bring_back_an_earlier_pass(run, decide, harm):
    run("software", hours_ago=2)
    folder = run("fallback", change=as_the_cells_own)
    edit = {"called a bench": {"kind": "bench"}, "dated back": {"started": "2020-01-01T00:00:00Z"}}
    write(folder, read(folder) | edit.get(harm, {"kind": "build"}), seal=False)
    if harm.startswith("cut"):
        (folder / "record.json").write_text("{")
    if harm == "removed":
        (folder / "record.json").unlink()
    if harm == "cut and moved":
        folder.rename(folder.with_name("second-box"))
    assert decide(SOFTWARE).verdict == "fail"


@pytest.mark.parametrize("place", ["behind a link", "inside another run", "below a stray record"])
def test_a_later_failure_is_found_wherever_it_lies(run, decide, tmp_path, place):
    first, failure = run("software", hours_ago=2), run("fallback", change=as_the_cells_own)
    (tmp_path / "logs/loop").symlink_to(".")
    if place == "behind a link":
        failure.symlink_to(failure.rename(tmp_path / "elsewhere"))
    elif place == "inside another run":
        failure.rename(first / failure.name)
    else:
        (tmp_path / "logs/record.json").write_text("{")
    assert decide(SOFTWARE).cells[0].status == "fail"


def test_a_folder_that_is_not_there_is_no_empty_one(harness, run, tmp_path):
    run("cpu")
    (tmp_path / "m.yaml").write_text("recipes: cpu")
    assert "misspelt" in harness("gate", "m.yaml", "--logs", "logs", "--logs", "misspelt", code=1).stdout


def test_a_rule_for_a_pin_holds_for_its_hash(harness, run, tmp_path):
    commit = read(run("software"))["source"]["commit"]
    (tmp_path / "m.yaml").write_text(SOFTWARE + "pins: default\nrules: [{pin: default, set: [expect.min_devices=2]}]")
    assert "min_devices" in harness("gate", "m.yaml", "--pin", commit, code=1).stdout
    assert "rules.0 does not apply" in harness("gate", "m.yaml", "--pin", "v0.7.0", code=1).stderr


def test_a_cells_secret_is_neither_compared_nor_shown(run, decide):
    matrix = "recipes: cpu\nrules: [{set: [run.env.MY_API_KEY=planted-value]}]"
    run("cpu", hours_ago=2)
    assert "planted" not in decide(matrix).model_dump_json()
    run("cpu", change=lambda data: data["recipe"]["run"].update(env={"MY_API_KEY": "[hidden]"}))
    assert decide(matrix).verdict == "pass"


def test_an_adapter_is_held_to_its_hash(run, decide, tmp_path):
    (adapter := tmp_path / "lora.gguf").write_text("first")
    run("cpu", change=lambda data: data["run"].update(inputs={str(adapter): files.sha256(adapter)}))
    assert decide("recipes: cpu").verdict == "pass"
    adapter.write_text("second")
    assert "another lora.gguf" in decide("recipes: cpu").cells[0].reason


def test_a_repository_needs_a_commit(run, decide):
    run("served", change=lambda data: data["recipe"]["model"].update(revision=None))
    matrix = "recipes: smollm2\nrules: [{set: [model.revision=null, server=null]}]"
    assert "can change" in decide(matrix).cells[0].reason


def test_a_waiver_holds_until_its_date_and_is_printed(harness, run, decide):
    run("cpu")
    matrix = "recipes: [cpu, cuda]\nwaivers: [{cell: cuda, reason: the card is away, until: %s}]"
    today = datetime.now(UTC).date()
    assert "waiver ended" in decide(matrix % (today - timedelta(days=1))).cells[1].reason
    assert decide(matrix % today).verdict == "pass"
    assert f"WAIVED until {today}: the card is away" in harness("gate", "m.yaml", code=0).stdout


def test_no_record_is_never_a_pass(decide):
    assert decide("recipes: cpu\nrules: [{required: false}]").verdict == "fail"


def test_a_waiver_that_matches_no_cell_gets_a_notice(harness, tmp_path):
    (tmp_path / "m.yaml").write_text("recipes: cpu\nwaivers: [{cell: cpuu, reason: away, until: 2099-01-01}]")
    assert "waivers.0 matches no cell" in harness("gate", "m.yaml", code=1).stderr
