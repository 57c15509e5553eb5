"""With default settings a pass means "checked". Each test has a fault that must not pass, and a healthy control."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from harness import load_recipe
from harness.commands.check_server import Asked, check_server
from harness.features.originals.checks.outputs import default_limits, judge_outputs
from harness.features.originals.checks.tokenizer import judge_settings
from harness.features.originals.checks.weights import judge_weights
from harness.features.server import running
from harness.models.gguf_file import open_model
from harness.records import store
from harness.records.diff import diff, load_to_compare
from harness.schema.build import Compiler
from harness.schema.model import ExaminedWeights, FileWeights, Outputs, Shard, TokenizerSettings, ZeroRun
from harness.schema.recipe import ModelSettings
from harness.system.progress import SILENT
from harness.verdicts.audit import audit
from tests.records.test_audit import key_pair
from tests.support.command import ONE_SPEED_TEST
from tests.support.logs import explained, load_log
from tests.support.records import captured, read, unpack_samples


@pytest.fixture
def on_stand_ins(harness, stand_ins):
    def run(*settings, command="verify", recipe="cpu", code):
        flags = (f"--set={each}" for each in settings)
        result = harness(command, recipe, "--bin-dir", stand_ins.bin_dir, *flags, "--json", code=code)
        assert harness.audit(result)[0] == "sound"
        return result

    return run


def test_an_artifacts_server_must_answer_the_canary(on_stand_ins):
    assert on_stand_ins(code=0).check("canary.server")["status"] == "pass"
    failure = on_stand_ins("run.env.STAND_IN_SERVER=load", code=1).failure
    assert (failure["class"], failure["summary"].startswith("through llama-server")) == ("crash", True)


def test_a_server_that_crashes_as_it_stops_fails_and_one_that_is_killed_does_not(on_stand_ins):
    result = on_stand_ins("server={}", "run.env.STAND_IN_SERVER=stop", code=1)
    assert (result.failure["class"], result.check("server.health")["status"]) == ("crash", "fail")
    on_stand_ins("server={}", "run.env.STAND_IN_SERVER=deaf", code=0)


def test_a_crash_that_needs_the_tracer_is_not_blamed_on_the_build(harness, stand_ins, tmp_path):
    (program := tmp_path / "bin/llama-cli").parent.mkdir()
    real = shutil.copy(stand_ins.bin_dir / "llama-cli", program.with_name("llama-completion"))
    program.write_text(f'#!/bin/sh\n[ -z "$HARNESS_TRACE_FOLDER" ] || kill -SEGV $$\nexec {real} "$@"\n')
    program.chmod(0o755)
    result = harness.verify("--bin-dir", program.parent, code=4)
    assert (result.check("run")["status"], "crashed with the tracer" in result.check("trace")["detail"]) == (
        "pass",
        True,
    )


@pytest.mark.parametrize(("splits", "code"), [(2, 0), (12, 4)])
def test_a_speed_needs_as_few_splits_as_the_run_that_was_confirmed(on_stand_ins, splits, code):
    settings = (ONE_SPEED_TEST.removeprefix("--set="), f"run.env.STAND_IN_SPLITS={splits}")
    (row,) = on_stand_ins(*settings, command="bench", recipe="vulkan-software", code=code).json["bench"]["rows"]
    assert (bool(row["tokens_per_second"]), "12 splits" in row["detail"]) == (code == 0, code == 4)


def test_a_reference_for_this_hardware_must_be_compared(harness, on_stand_ins):
    speed = ONE_SPEED_TEST.removeprefix("--set=")
    first = on_stand_ins(speed, "bench.references=[{host: another, tokens_per_second: 1}]", command="bench", code=0)
    (reference,) = yaml.safe_load((harness.folder(first) / "references.yaml").read_text())
    drifted = reference | {"conditions": reference["conditions"] | {"threads": "99"}}
    for each, code in ((reference, 0), (drifted, 4)):
        on_stand_ins(speed, f"bench.references=[{json.dumps(each)}]", command="bench", code=code)


@pytest.mark.parametrize(("status", "code"), [(400, 0), (500, 1), (429, 4)])
def test_a_row_that_the_server_fails_on_is_more_than_a_wrong_answer(on_stand_ins, tmp_path, status, code):
    (tmp_path / "set.csv").write_text("question,answer\nfail,READY\n" + "".join(f"{n}?,READY\n" for n in range(19)))
    on_stand_ins("server.held_out={path: set.csv, expected: 0.9}", f"run.env.STAND_IN_ERRORS={status}", code=code)


def test_a_claim_of_layers_with_every_weight_on_the_host_asks_what_was_expected():
    log = load_log([("CPU_Mapped", 100)], kv="CPU")
    assert (explained(log).verdict, "--expect none" in explained(log).doubt) == ("inconclusive", True)
    assert explained(log, expect="none").verdict == "pass"
    assert explained(load_log([("CPU_Mapped", 100)], kv="CPU", claim="0/5")).verdict == "pass"


@pytest.mark.parametrize(
    ("overrides", "no_identity", "status"),
    [
        ((), False, "inconclusive"),
        ((), True, "unavailable"),
        (("server.held_out={path: set.csv, expected: 1}",), False, "unavailable"),
    ],
)
def test_a_server_on_another_host_is_not_known_by_its_name(
    stand_ins, canary, tmp_path, monkeypatch, overrides, no_identity, status
):
    monkeypatch.setattr(running, "find_listener", lambda *address: None)
    (tmp_path / "set.csv").write_text("question,answer\nWell?,READY\n")
    (adapter := tmp_path / "lora.gguf").write_text("an adapter")
    with stand_ins.server(canary, tmp_path / "server.log", "--lora", adapter) as server:
        overrides += (f"server.args=[--lora, {adapter}]",)
        asked = Asked(server.url, None, str(canary), None, None, overrides, None, True, no_identity, None)
        record = check_server(asked, tmp_path / "logs", SILENT)
    assert [each.status for each in record.checks if each.name in ("server.identity", "server.adapters")] == [
        status
    ] * 2
    assert (record.server.is_model_unverified, any(record.server.adapters.values())) == (True, False)
    assert (record.verdict == "pass", audit(store.read(tmp_path / "logs" / record.id)).result) == (
        status == "unavailable",
        "sound",
    )


@pytest.mark.parametrize(
    ("tensor", "is_named", "status"),
    [
        ("blk.0.ffn_up.weight", False, "inconclusive"),
        ("blk.0.ffn_up.weight", True, "pass"),
        ("output.weight", False, "pass"),
    ],
)
def test_zeroes_need_a_reason(canary, tensor, is_named, status):
    model, runs = open_model(str(canary)).identity, (ZeroRun(tensor=tensor, bytes=1 << 18),)
    examined = ExaminedWeights(files=(FileWeights(filename=model.filename, tensors=1, not_finite=(), zero_runs=runs),))
    settings = ModelSettings(sha256=model.sha256 if is_named else None)
    assert judge_weights(examined, settings, [model]).check.status == status


@pytest.mark.parametrize(("named", "status"), [("1", "inconclusive"), ("3", "pass")])
def test_the_first_shards_hash_does_not_stand_for_the_others(canary, named, status):
    shards = tuple(Shard(filename=digit, bytes=1, sha256=digit * 64) for digit in "12")
    model = open_model(str(canary)).identity.model_copy(update={"shards": shards, "sha256": "3" * 64})
    check = judge_weights(ExaminedWeights(files=()), ModelSettings(sha256=named * 64), [model]).check
    assert (check.status, "3" * 64 in check.detail) == (status, status != "pass")


@pytest.mark.parametrize(
    ("eos", "has_its_template", "accepted", "status"),
    [
        (2, True, "[]", "pass"),
        (30, True, "[]", "fail"),
        (2, False, "[eos]", "fail"),
        (30, False, "eos, template", "pass"),
    ],
)
def test_special_tokens_and_the_template_are_the_originals(eos, has_its_template, accepted, status):
    allowed = {"eos_token_id": [0, 2], "bos_token_id": []}
    seen = TokenizerSettings(
        found={"eos_token_id": eos, "bos_token_id": 1}, allowed=allowed, has_its_template=has_its_template
    )
    assert judge_settings(seen, load_recipe(overrides=[f"model.accept_changes={accepted}"])).check.status == status


@pytest.mark.parametrize(("is_comparable", "status"), [(True, "inconclusive"), (False, "unavailable")])
def test_outputs_that_could_have_been_compared_are_missed(is_comparable, status):
    found = Outputs(gap="the original does not fit", is_comparable=is_comparable)
    assert judge_outputs(found, default_limits("Q8_0")).check.status == status


def test_the_first_line_and_the_gate_name_what_was_not_checked(harness, stand_ins, tmp_path):
    (tmp_path / "m.yaml").write_text(f"include: [{{recipe: cpu, artifact: {{bin_dir: {stand_ins.bin_dir}}}}}]\n")
    shown = harness("verify", "--bin-dir", stand_ins.bin_dir, code=0).stdout
    assert shown.startswith("PASS  cpu; not checked: trace, arithmetic\n")
    (cell,) = harness("matrix", "m.yaml", "--json", code=0).json["cells"]
    assert cell["artifact"] == read(tmp_path / "logs" / cell["record"])["artifact"]["sha256"]
    gate = harness("gate", "m.yaml", "--json", code=0).json
    assert (gate["summary"].partition("; ")[2], gate["signatures_checked"]) == (
        "not checked: trace, arithmetic; signatures not checked",
        False,
    )
    private, public = key_pair(tmp_path, "key")
    harness("attest", *tmp_path.glob("logs/2*"), "--key", private, code=0)
    (cell,) = (gate := harness("gate", "m.yaml", "--trust", public, "--json", code=0).json)["cells"]
    page = harness("report", "m.yaml", "--trust", public, "--format", "html", code=0).stdout
    assert (
        f"signed by {cell['signed_by']}" in page,
        "not checked: trace" in page,
        "signatures" in gate["summary"],
    ) == (True, True, False)


@pytest.mark.parametrize(("complete", "status"), [(True, "pass"), (False, "missing")])
def test_the_gate_wants_every_check_of_today(harness, tmp_path, complete, status):
    captured("cpu", tmp_path / "logs", complete=complete)
    (tmp_path / "m.yaml").write_text("recipes: [cpu]\n")
    (cell,) = harness("gate", "m.yaml", "--json").json["cells"]
    assert (cell["status"], "needs canary.no_flash_attention" in cell["reason"]) == (status, not complete)


def test_the_gate_needs_the_held_out_set_and_lists_a_file_of_one_machine(harness, stand_ins, tmp_path):
    (tmp_path / "set.csv").write_text("question,answer\nWell?,READY\n")
    (driver := tmp_path / "driver.json").write_text("{}")
    recipe = {"backend": "cpu", "artifact": {"bin_dir": str(stand_ins.bin_dir)}, "run": {"env": {"ICD": str(driver)}}}
    recipe["witnesses"] = {"arithmetic": "off"}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe | {"server": {"held_out": {"path": "set.csv", "expected": 1}}}))
    (tmp_path / "m.yaml").write_text("recipes: [r.yaml]\n")
    harness("matrix", "m.yaml", code=0)
    driver.unlink()
    assert "run.env.ICD" in harness("gate", "m.yaml", "--json", code=0).json["cells"][0]["not_checked"]
    (tmp_path / "set.csv").unlink()
    assert "server.held_out.path is not on this host" in harness("gate", "m.yaml", code=1).stdout


def test_an_old_record_of_binaries_is_not_repeated_with_a_build(harness, tmp_path):
    folder = captured("cpu", tmp_path / "logs", change=lambda data: data.update(source=None))
    assert "--bin-dir" in harness("verify", folder, code=2).stderr
    assert load_recipe(folder, trust_record=True).artifact.bin_dir == read(folder)["build"]["bin_dir"]


def test_an_old_record_does_not_disown_its_pack(harness, tmp_path):
    unpack_samples(tmp_path)
    assert harness("audit", "build", "--artifact", "pack.tar.gz", "--json", code=4).json["artifact"] == "no hash"


def test_diff_has_no_row_for_a_compiler_without_a_name(tmp_path):
    record = store.load_record(captured("cpu", tmp_path))
    compilers = record.build.compilers | {"ASM": Compiler(id=None, version=None, path="cc")}
    assert (
        diff(record, record.model_copy(update={"build": record.build.model_copy(update={"compilers": compilers})}))
        == ()
    )


def test_a_hole_across_several_tensors(harness, stand_ins, canary):
    data = canary.read_bytes()
    Path("m.gguf").write_bytes(data[:1_500_000] + bytes(300_000) + data[1_800_000:])
    assert (
        "of zeroes"
        in harness.verify("--bin-dir", stand_ins.bin_dir, "--model", "m.gguf", code=4).check("weights")["detail"]
    )


def test_diff_reads_an_old_records_cpu_features_from_its_log(tmp_path):
    assert "AVX2" in load_to_compare(captured("cpu", tmp_path)).run.cpu_features
