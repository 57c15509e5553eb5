"""The fingerprint, and the cell that each record counts for. The gate, --failed and the report must agree."""

import hashlib
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from harness import load_recipe, load_record
from harness.records.fingerprint import LocalInputs, fingerprint_of, hash_file, with_build_of
from harness.records.store import gather
from harness.release.cells import cells_of, read_matrix
from harness.release.decide import CellDecider, Policy
from harness.release.pages.overview import overview_of
from harness.schema.model import ModelIdentity
from harness.schema.recipe import Recipe
from tests.support.records import audit_seal, captured, failing, marked, read, unpack_samples, write_run


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return read(captured("cpu", tmp_path_factory.mktemp("sample")))


@pytest.fixture
def recipe(tmp_path):
    def recipe(text="", name="r"):
        (tmp_path / f"{name}.yaml").write_text(f"source: default\nbackend: cpu\n{text.replace('$', str(tmp_path))}")
        return load_recipe(tmp_path / f"{name}.yaml")

    return recipe


@pytest.fixture
def run(tmp_path, sample):
    def run(recipe, minutes_ago, **parts):
        return write_run(tmp_path / "logs", sample, recipe, ago(minutes_ago), **parts)

    return run


@pytest.fixture
def decider(tmp_path):
    def decider(matrix="recipes: r.yaml", pin=None):
        (tmp_path / "m.yaml").write_text(matrix)
        cells = cells_of(read_matrix(str(tmp_path / "m.yaml"), pin), {})
        policy = Policy(datetime.now(UTC), timedelta(days=7), (), audit_seal, hash_file)
        return CellDecider(cells, gather([tmp_path / "logs"]), policy), cells

    return decider


@pytest.fixture
def statuses(decider):
    def statuses(*args):
        found, cells = decider(*args)
        return [found.decide(cell).status for cell in cells]

    return statuses


@pytest.fixture
def agreed(decider, tmp_path):
    """The status of the only cell, which is the same for all three commands."""

    def agreed():
        found, (cell,) = decider()
        status = found.decide(cell).status
        assert found.needs_another_run(cell) == (status != "pass")
        assert overview_of(gather([tmp_path / "logs"])).grid()[cell.recipe.source.commit]["cpu"].status == status
        return status

    return agreed


def ago(minutes):
    return datetime.now(UTC) - timedelta(minutes=minutes)


SET = "server: {held_out: {path: set.jsonl, expected: 1, command: [sh, score.sh]}}"
TOOLCHAIN = "build: {options: {CMAKE_TOOLCHAIN_FILE: $/tc.cmake}}"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("run: {args: [--lora-scaled, '$/a.gguf:0.5,$/b.gguf:1']}", "b.gguf"),
        ("run: {args: [-md, $/d-00001-of-00002.gguf]}", "d-00002-of-00002.gguf"),
        ("run: {env: {LD_PRELOAD: '$/a.gguf $/b.gguf'}}", "b.gguf"),
        ("server: {args: [--chat-template-file, $/t.jinja]}", "t.jinja"),
        ("server: {template: t.jinja}", "t.jinja"),
        ("server: {client: [python3, score.sh]}", "score.sh"),
        ("server: {client: [sh, -c, 'cat $/score.sh']}", "score.sh"),
        (SET, "set.jsonl"),
        (SET, "score.sh"),
        (TOOLCHAIN, "tc.cmake"),
        (TOOLCHAIN, "flags.cmake"),
        (TOOLCHAIN, "cc.sh"),
        (TOOLCHAIN, "forced.h"),
        ("build: {env: {CFLAGS: '-O2 -include $/a.gguf'}}", "a.gguf"),
    ],
)
def test_a_pass_is_of_the_content_of_each_input(recipe, run, decider, tmp_path, text, name):
    for each in ("a.gguf", "b.gguf", "d-00001-of-00002.gguf", "score.sh", "set.jsonl", name):
        (tmp_path / each).write_text("first")
    (tmp_path / "tc.cmake").write_text(
        'set(HERE "${CMAKE_CURRENT_LIST_DIR}")\ninclude(${HERE}/flags.cmake)\nset(CMAKE_C_COMPILER ${HERE}/cc.sh)\n'
        'string(APPEND CMAKE_C_FLAGS_INIT " -include ${HERE}/forced.h")'
    )
    record = run(recipe(text), 5).name
    found, (cell,) = decider()
    assert (found.decide(cell).status, found.is_current(cell, record)) == ("pass", True)
    (tmp_path / name).write_text("second")
    found, (cell,) = decider()
    assert (found.decide(cell).status, found.is_current(cell, record)) == ("missing", False)
    assert found.needs_another_run(cell)


def test_a_file_that_is_gone_is_not_matched_by_its_name(recipe, run, decider, tmp_path):
    (tmp_path / "t.jinja").write_text("first")
    record = run(recipe("server: {template: t.jinja}"), 5).name
    (tmp_path / "t.jinja").unlink()
    found, (cell,) = decider()
    assert (found.decide(cell).status, found.is_current(cell, record)) == ("missing", False)


def test_outputs_and_bad_paths_have_no_digest(recipe, tmp_path):
    (tmp_path / "out.log").touch()
    (tmp_path / "loop").symlink_to("loop")
    odd = f"run: {{env: {{MY_LOG: $/out.log, A: '/dev/zero:/proc/self/mem:$:$/loop:/{'x' * 5000}'}}}}"
    assert not any(fingerprint_of(recipe(odd)).files.values())


def test_the_hash_of_a_first_shard_does_not_cover_the_second(recipe, run, statuses, sample, tmp_path):
    paths = [tmp_path / f"s-0000{number}-of-00002.gguf" for number in (1, 2)]
    for path in paths:
        path.write_text(path.name)
    shards = [{"filename": path.name, "bytes": 1, "sha256": hash_file(path)} for path in paths]
    run(
        recipe(f"model: {{path: {paths[0]}, sha256: '{hash_file(paths[0])}'}}"),
        5,
        model=sample["model"] | {"shards": shards},
    )
    assert statuses() == ["pass"]
    paths[1].write_text("garbage")
    assert statuses() == ["missing"]


def test_a_template_added_to_the_weights_is_another_model(recipe, sample, tmp_path):
    (folder := tmp_path / "weights").mkdir()
    (folder / "model.safetensors").write_text("tensors")
    step = {"step": "convert", "inputs": {"model.safetensors": hash_file(folder / "model.safetensors")}}
    model = ModelIdentity.model_validate(sample["model"] | {"lineage": [step]})
    inputs = LocalInputs(recipe("model: weights"), hash_file)
    assert inputs.model_difference(model) is None
    (folder / "chat_template.jinja").write_text("new")
    assert "another weights" in inputs.model_difference(model)


def test_a_pack_brings_the_inputs_of_its_build(recipe, tmp_path):
    (tmp_path / "tc.cmake").write_text("first")
    built = fingerprint_of(recipe(TOOLCHAIN))
    (tmp_path / "tc.cmake").write_text("second")
    assert with_build_of(fingerprint_of(recipe(TOOLCHAIN)), built) == built


def test_a_secret_counts_and_is_not_exposed(recipe, run, decider, tmp_path):
    (tmp_path / "keys").write_text("hunter2")
    text = "run: {env: {MY_TOKEN: %s}}\nserver: {args: [--api-key-file, $/keys]}"
    stored = (run(recipe(text % "hunter2"), 5) / "record.json").read_text()
    assert not any(each in stored for each in ("hunter2", hashlib.sha256(b"hunter2").hexdigest()))
    found, (cell,) = decider()
    assert found.decide(cell).status == "pass"
    recipe(text % "hunter3")
    found, (cell,) = decider()
    assert found.decide(cell).reason.endswith("run.env.MY_TOKEN, which holds a secret, differs")


def test_a_marked_record_counts_for_its_own_cell_at_any_name_of_its_pin(recipe, run, statuses):
    recipe(name="a")
    run(recipe("expect: {reply: READY}", name="b"), 5, **marked("b@own"))
    assert statuses("recipes: [a.yaml, b.yaml]") == ["missing", "pass"]
    assert statuses("recipes: a.yaml") == ["missing"]
    assert statuses("recipes: [a.yaml, b.yaml]", "default") == ["missing", "pass"]


def test_a_plain_pass_needs_one_cell_and_a_plain_failure_does_not(recipe, run, statuses):
    own = recipe()
    twins = f"recipes: r.yaml\npins: [default, {own.source.commit}]"
    run(own, 9)
    assert (statuses(), statuses(twins)) == (["pass"], ["missing", "missing"])
    run(own, 7, **marked("r@default"))
    assert statuses(twins) == ["pass", "missing"]
    run(own, 5, **failing())
    assert statuses(twins) == ["fail", "fail"]


@pytest.mark.parametrize(
    ("text", "parts", "status"),
    [
        ("bench: {}", {"kind": "bench", **failing()}, "fail"),
        ("bench: {}", {"kind": "bench", **failing("bench")}, "fail"),
        ("bench: {}", {"kind": "tune", **failing("bench")}, "fail"),
        ("", {"kind": "build", **failing("build"), "source": None, "build": None}, "fail"),
        ("", failing(), "fail"),  # one side of `compare`, which leaves the server out
        ("server: {}", {**failing(), "secrets": ["the word"]}, "fail"),
        ("server: {}", {**failing(), "secrets": ["the word"], "fingerprint": None}, "fail"),
        ("server: {}", {**failing(), "subject": "archive"}, "fail"),
        ("server: {}", {**failing("model"), "subject": "folder", "source": None, "build": None}, "pass"),
        ("server: {}", {**failing("build", "source"), "subject": None, "source": None, "build": None}, "pass"),
        ("server: {}", {"verdict": "inconclusive", "exit_code": 2}, "pass"),
        ("server: {}", {"verdict": "inconclusive", "exit_code": 3}, "pass"),
        ("bench: {}", {"kind": "bench", "verdict": "inconclusive", "exit_code": 130}, "pass"),
    ],
)
def test_which_newer_runs_are_evidence(recipe, run, agreed, text, parts, status):
    run(recipe(text), 5, **parts)
    run(recipe("server: {}"), 9, **marked("r@own"))
    assert agreed() == status


def test_a_failed_sweep_or_a_mistyped_source_is_not_the_cells_failure(recipe, run, statuses, tmp_path):
    run(recipe("bench: {sweep: {threads: [1, 2]}}"), 5, kind="bench", **failing("bench"))
    run(own := recipe(), 9)
    mistyped = load_recipe(tmp_path / "r.yaml", source="/typo")
    run(mistyped, 4, **failing("source", "source"), source=None, build=None)
    assert statuses() == ["pass"]
    run(own, 3, **failing("source", "source"), source=None, build=None)
    assert statuses() == ["fail"]


def test_only_verify_clears_a_failure(recipe, run, agreed):
    run(own := recipe(), 9)
    run(own, 7, kind="bench", **failing())
    run(own, 5, kind="bench")
    assert agreed() == "fail"
    run(own, 3)
    assert agreed() == "pass"


@pytest.mark.parametrize(("side", "expected"), [("A", ["fail", "pass"]), ("B", ["pass", "fail"]), (None, ["pass"] * 2)])
def test_compare_counts_against_the_side_that_crashed(recipe, run, statuses, tmp_path, side, expected):
    records = map(read, (path.parent for path in unpack_samples(tmp_path / "samples").glob("*/record.json")))
    compare = next(each for each in records if each["kind"] == "compare")
    recipes = recipe(name="a"), recipe("run: {tokens: 8}", name="b")
    sides = {name: run(each, 8).name for name, each in zip("ab", recipes, strict=True)}
    rows = [compare["bench"]["rows"][0] | {"varied": {"side": side}, "failure": failing()["failure"]}] if side else []
    parts = {"comparison": compare["comparison"] | sides, "bench": {"rows": rows}, "finished": ago(5).isoformat()}
    run(recipes[0], 9, kind="compare", source=None, build=None, **parts, **failing("bench"))
    assert statuses("recipes: [a.yaml, b.yaml]") == expected


@pytest.mark.parametrize("dated", [-50, 2], ids=["still ahead", "no longer ahead"])
def test_a_clock_that_is_ahead_hides_no_failure(recipe, run, agreed, dated):
    run(own := recipe(), dated, written=ago(9))
    assert agreed() == "pass"
    run(own, 5, **failing())
    assert agreed() == "inconclusive"


def test_an_early_failure_leaves_only_its_folder(recipe, run, agreed):
    run(own := recipe(), 9)
    (run(own, 5, **failing("model")) / "record.json").unlink()
    assert agreed() == "inconclusive"


def test_a_pass_of_another_recipe_does_not_cover_a_failure(recipe, run, agreed):
    run(recipe("run: {tokens: 8}"), 5)
    run(recipe(), 9, **failing())
    assert agreed() == "fail"


def test_a_resumed_matrix_keeps_no_result_that_was_overtaken_or_fixed(recipe, run, decider):
    passed = run(own := recipe(), 9, **marked("r@own")).name
    failed = run(own, 5, **marked("r@own"), **failing()).name
    found, (cell,) = decider()
    assert (found.is_current(cell, passed), found.is_current(cell, failed)) == (False, True)
    recipe("run: {timeout: 2000}")
    found, (cell,) = decider()
    assert not found.is_current(cell, failed)


@pytest.mark.parametrize(
    "command", ["[sh, s.sh, --share, %s/4]", "[sh, -c, '/bin/test %s = 1 >/dev/null']", "[sh, s.sh, 'http://h%s/v1']"]
)
def test_a_word_with_a_slash_is_compared_whole(recipe, run, statuses, command):
    text = f"server: {{client: {command}}}"
    run(recipe(text % 1), 5)
    assert statuses() == ["pass"]
    recipe(text % 3)
    assert statuses() == ["missing"]


def test_a_secret_of_the_scorer_counts(recipe, run, statuses):
    text = "server: {held_out: {path: set.jsonl, expected: 1, command: [score, --api-key, %s, '%s']}}"
    run(recipe(text % ("hunter2hunter2", "hunter2hunter2")), 5, secrets=["hunter2hunter2"])
    assert statuses() == ["pass"]
    recipe(text % ("hunter3hunter3", "hunter3hunter3"))
    assert statuses() == ["missing"]


def test_the_failure_of_a_recipe_that_was_built_in_python_counts(recipe, run, agreed):
    run(own := recipe(), 9, **marked("r@own"))
    run(Recipe(name="r", source=own.source, backend="cpu"), 5, **failing())
    assert agreed() == "fail"


@pytest.mark.parametrize("text", ["run: {tokens: %s}", "run: {env: {MY_TOKEN: hunter%s}}"])
def test_failed_selects_a_cell_whose_settings_changed(recipe, run, decider, text):
    run(recipe(text % 20), 5, **marked("r@own"))
    recipe(text % 30)
    found, (cell,) = decider()
    assert (found.decide(cell).status, found.needs_another_run(cell)) == ("missing", True)


def test_failed_selects_a_cell_whose_only_record_is_gone(recipe, run, decider):
    recipe(name="untried")
    (run(recipe(), 5, **failing()) / "record.json").unlink()
    found, cells = decider("recipes: [r.yaml, untried.yaml]")
    assert list(map(found.needs_another_run, cells)) == [True, False]


def test_a_record_that_was_copied_over_a_failure_does_not_hide_it(recipe, run, agreed):
    passed = run(own := recipe(), 9)
    (run(own, 5, **failing()) / "record.json").write_bytes((passed / "record.json").read_bytes())
    assert agreed() == "inconclusive"


def test_a_cut_copy_of_a_pass_does_not_spoil_it(recipe, run, agreed):
    passed = run(recipe(), 5)
    (shutil.copytree(passed, passed.parent / "again" / passed.name) / "record.json").write_text("{")
    assert agreed() == "pass"


@pytest.mark.parametrize(("whole", "partial"), ["ab", "ba"])
def test_of_two_copies_the_whole_one_counts(tmp_path, whole, partial):
    sample = min(unpack_samples(tmp_path / "samples", 5).glob("**/run.log")).parent
    kept, cut = (shutil.copytree(sample, tmp_path / place / sample.name) for place in (whole, partial))
    (cut / "run.log").unlink()
    assert [each.path.parent for each in gather([kept.parent, cut.parent]).records] == [kept]


def test_a_cut_record_in_a_renamed_folder_may_be_a_later_failure(recipe, run, agreed):
    run(own := recipe(), 9)
    shutil.rmtree(later := run(own, 5, **failing()))
    (copy := later.with_name(f"{later.name} (1)")).mkdir()
    (copy / "record.json").write_text("{")
    assert agreed() == "inconclusive"


def test_a_script_that_is_now_found_elsewhere_is_compared(recipe, run, tmp_path):
    (tmp_path / "weights").mkdir()
    for name in ("c.sh", "weights/c.sh"):
        (tmp_path / name).write_text(name)
    text = "model: weights\nserver: {client: [sh, c.sh]}"
    record = load_record(run(recipe(text), 5))
    (tmp_path / "c.sh").unlink()
    assert any(LocalInputs(recipe(text), hash_file).changed_files(record))


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("server: {client: [sh, /srv/my-app/bin/c.sh]}", "/srv/my-app"),
        ("server: {held_out: {path: /srv/my-app/set.csv, expected: 1}}", "-app/set"),
        ('server: {args: [--alias, "two long\\nlines of text, then more"]}', "two long\nlines of text"),
    ],
)
def test_a_secret_with_a_slash_or_a_line_end_hides_no_failure(recipe, run, statuses, monkeypatch, text, secret):
    run(own := recipe(text), 9)
    with monkeypatch.context() as patch:
        patch.setenv("MY_SECRET", secret)
        run(own, 5, secrets=[secret], **failing("server"))
    assert statuses() == ["fail"]


@pytest.mark.parametrize("text", ["witnesses: {operations: required}", "expect: {reply: READY}"])
def test_a_failure_with_fewer_checks_counts_and_such_a_pass_does_not(recipe, run, statuses, text):
    weaker = recipe()
    run(recipe(text), 9)
    run(weaker, 7, **failing())
    run(weaker, 5)
    assert statuses() == ["fail"]


def test_a_model_in_a_mistyped_folder_is_not_the_cells_failure(recipe, run, statuses, tmp_path):
    (tmp_path / "other").mkdir()
    recipe("model: m.gguf")
    mistyped = load_recipe(tmp_path / "r.yaml", model=tmp_path / "other/m.gguf")
    run(mistyped, 9, **failing("model", "model-file"))
    assert statuses() == ["missing"]
    (tmp_path / "other/m.gguf").write_text("damaged")
    run(mistyped, 7, **failing("model", "model-file"))
    assert statuses() == ["fail"]


def test_a_model_that_is_missing_from_its_own_folder_is_a_failure(recipe, run, statuses):
    run(recipe("model: m.gguf"), 5, **failing("model", "model-file"))
    assert statuses() == ["fail"]
