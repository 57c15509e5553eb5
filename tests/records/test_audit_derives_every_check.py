"""A passing record whose evidence for one check is emptied, junk or gone does not audit as sound, even resealed."""

import json
import shutil
import sys

import pytest

from harness.features.server.checks.workloads import CHECKED
from harness.records import store
from harness.schema.upgrade import OF_A_SERVER
from harness.verdicts.audit import audit
from harness.verdicts.judge import CHECKS
from tests.support.command import ONE_SPEED_TEST
from tests.support.records import captured, read, unpack_samples, write

_RUN = ["run.log", "run.observed.json"]
_ROW = ["bench-001.log", "bench-001.out", "bench-001.observed.json"]
_SERVER_LOG = ["server.log", "server.observed.json"]
EVIDENCE = {
    **dict.fromkeys(("run", "libraries", "model", "placement", "reply", "driver"), _RUN),
    "trace": ["run.observed.json"],  # tests/real/test_tracer.py has run.trace.jsonl, which stand-ins do not write
    "weights": ["weights.observed.json"],
    "tokenizer": ["tokenizer.observed.json"],
    "canary": ["canary.log", "canary.observed.json"],
    "canary.no_flash_attention": ["canary.no_flash_attention.log", "canary.no_flash_attention.observed.json"],
    "canary.server": ["canary.server.log", "canary.server.observed.json"],
    "tokenizer.settings": ["tokenizer.settings.observed.json"],
    "operations": ["operations.log", "operations.observed.json"],
    # tests/real/test_arithmetic.py has the logs of the cases, which stand-ins cannot compute
    "arithmetic": ["arithmetic.cases.observed.json"],
    "arithmetic.quick": ["arithmetic.quick.observed.json"],
    "backend_ops": ["backend_ops.observed.json", "backend-ops-Vulkan0-ADD.log"],
    **dict.fromkeys(("bench", "bench.reference", "compare"), (*_ROW, "bench.observed.json")),
    **{f"compare.{part}": ["a.side.observed.json", "b.side.observed.json"] for part in OF_A_SERVER},
    "production": ["production.observed.json"],
    "tune": [*_ROW, "bench-002.log", "tune.observed.json"],
    "server.parser": ["parser.observed.json"],
    "server.health": ["server.health.observed.json"],
    "server.identity": ["server.identity.observed.json"],
    "server.adapters": ["server.adapters.observed.json"],
    "server.placement": _SERVER_LOG,
    "server.libraries": _SERVER_LOG,
    "server.tokenizer": ["server.tokenizer.observed.json"],
    "server.template": ["template.observed.json"],
    "server.chat": ["requests.jsonl"],
    **{
        f"server.{name}": [f"server.{name}.observed.json"]
        for name in ("streaming", "json_schema", "tools", "prompt_cache", "cancelling", "draft")
    },
    "server.callers": ["server.callers.observed.json"],
    "server.cache": ["server.cache.observed.json"],
    "server.client": ["server.client.observed.json"],
    "server.score": ["answers.jsonl", "server.score.observed.json"],
}
CLIENT = """\
import json, os, sys, urllib.request
body = json.dumps({"messages": json.loads(sys.argv[2])}).encode()
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
answer = json.load(opener.open(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
print(answer["choices"][0]["message"]["content"])
"""


def with_a_server(harness, stand_ins, model):
    (harness.cwd / "client").write_text(CLIENT)
    (harness.cwd / "lora.gguf").write_text("an adapter")
    (harness.cwd / "set.csv").write_text("question,answer\nWell?,READY\n")
    server = {
        "args": ["--lora", str(harness.cwd / "lora.gguf")],
        "client": [sys.executable, str(harness.cwd / "client")],
        "held_out": {"path": "set.csv", "expected": 1},
    }
    reference = {"host": "another", "tokens_per_second": 1, "test": "decode"}
    settings = [
        "witnesses.operations=on",
        "witnesses.arithmetic=on",
        f"server={json.dumps(server)}",
        f"bench.references=[{json.dumps(reference)}]",
    ]
    result = harness.verify("cpu", "--bin-dir", stand_ins.bin_dir, "--model", model, settings=settings, code=4)
    assert [each["name"] for each in result.json["checks"] if each["status"] == "inconclusive"] == ["arithmetic"]
    return result


def with_witnesses(harness, stand_ins, model):
    settings = ["witnesses.backend_ops=[ADD]"]
    return harness.verify("vulkan-software", "--bin-dir", stand_ins.bin_dir, settings=settings, code=0)


def of_a_running_server(harness, stand_ins, model):
    with stand_ins.server(model, harness.cwd / "its.log") as server:
        return harness("check-server", server.url, "--model", model, "--log", server.log, "--json", code=0)


def measuring(*command):
    def run(harness, stand_ins, model):
        return harness(*command, "--bin-dir", stand_ins.bin_dir, ONE_SPEED_TEST, "--json", code=0)

    return run


def tuned(harness, stand_ins, model):
    done = measuring("tune", "cpu")(harness, stand_ins, model)
    assert done.json["tuning"]["settings"]["flash_attention"] == "off"
    assert done.json["tuning"]["gain"]["ratio"] == pytest.approx(1.25, rel=0.01)
    return done


RUNS = {
    "verify with a server": with_a_server,
    "verify with witnesses": with_witnesses,
    "check-server": of_a_running_server,
    "bench": measuring("bench"),
    "tune": tuned,
    "compare": measuring("compare", "cpu", "cpu"),
    "compare speeds": measuring("compare", "cpu", "cpu", "--parts=speed"),
}


def result(folder):
    return audit(store.read(folder)).result


def assert_each_loss_is_found(folder, evidence):
    original = read(folder)
    assert result(folder) == "sound"
    for name in evidence:
        content = (folder / name).read_bytes()
        for junk in (b"", b"{}\n", b"junk\n"):
            (folder / name).write_bytes(junk)
            write(folder, dict(original))
            assert result(folder) == "altered", (name, junk)
        (folder / name).unlink()
        write(folder, original | {"files": {each: "" for each in original["files"] if each != name}})
        assert result(folder) == "altered", name
        (folder / name).write_bytes(content)
    write(folder, original)


def assert_each_deleted_check_is_found(folder, names):
    original = read(folder)
    for name in names:
        write(folder, original | {"checks": [each for each in original["checks"] if each["name"] != name]})
        assert result(folder) == "altered", name
    write(folder, original)


def assert_an_edited_speed_is_found(folder):
    original, data = read(folder), read(folder)
    data["bench"]["rows"][0]["tokens_per_second"] *= 2
    write(folder, data)
    assert audit(store.read(folder)).problems == ("the evidence gives another `bench` part",)
    write(folder, original)


@pytest.mark.parametrize("command", RUNS)
def test_a_new_record(harness, tmp_path, stand_ins, canary, command):
    record = RUNS[command](harness, stand_ins, shutil.copy(canary, tmp_path / "model.gguf")).json
    folder, names = tmp_path / "logs" / record["id"], {check["name"] for check in record["checks"]}
    assert set(audit(store.read(folder)).derived) == names
    assert_each_loss_is_found(folder, {file for name in names - {"build"} for file in EVIDENCE[name]})
    assert_each_deleted_check_is_found(folder, names)
    if record["bench"]:
        assert_an_edited_speed_is_found(folder)

    # Claiming the older evidence format does not excuse the missing evidence.
    kept = {name: "" for name in record["files"] if not name.endswith(("health.observed.json", "001.observed.json"))}
    for name in record["files"].keys() - kept:
        (folder / name).unlink()
    write(folder, record | {"evidence_format": 1, "files": kept})
    assert result(folder) == ("altered" if kept.keys() != record["files"].keys() else "sound")


def test_a_record_of_evidence_format_1(tmp_path):
    folder = captured("served", tmp_path, complete=False)
    rebuilt = ("tokenizer", "server.tokenizer", "server.template", "server.chat", "canary")
    evidence = [*(file for name in rebuilt for file in EVIDENCE[name]), "server.log", "answers.jsonl", "bench-001.log"]
    assert_each_loss_is_found(folder, evidence)
    assert_each_deleted_check_is_found(folder, [check["name"] for check in read(folder)["checks"]])


def test_a_tokenizer_check_cannot_be_left_out_with_its_evidence(tmp_path):
    data = read(folder := captured("served", tmp_path))
    data["checks"] = [check for check in data["checks"] if check["name"] != "server.tokenizer"]
    del data["files"]["server.tokenizer.observed.json"]
    (folder / "server.tokenizer.observed.json").unlink()
    write(folder, data)
    assert audit(store.read(folder)).problems == ("a pass needs the checks server.tokenizer",)


def test_every_check_of_a_model_has_its_evidence_listed_here():
    without_a_model = {"build", "artifact", "portability", "bisect"}
    # tests/real/test_self_test.py and tests/real/test_workloads.py have these, which stand-ins cannot run.
    real = {"canary.each_device", "extra_models", "vision", "outputs", *(f"server.{each}" for each in CHECKED)}
    real |= {"variants", "architectures"}  # in tests/real/test_cpu_arithmetic.py and test_long.py
    real |= {rule.name for rule in CHECKS if rule.name.startswith(("server.soak", "server.router", "server.tls"))}
    only_if_there_are_any = {"warnings", "server.warnings", "server.extra_models"}
    assert {rule.name for rule in CHECKS} - without_a_model - real - only_if_there_are_any == EVIDENCE.keys()


def test_a_check_cannot_be_switched_off_nor_a_count_of_layers_edited(harness, stand_ins, tmp_path):
    settings = ["witnesses.operations=on"]
    folder = (
        tmp_path / "logs" / harness.verify("cpu", "--bin-dir", stand_ins.bin_dir, settings=settings, code=0).json["id"]
    )
    without, edited = read(folder), read(folder)
    without["recipe"]["witnesses"]["operations"] = "off"
    without["checks"] = [check for check in without["checks"] if check["name"] != "operations"]
    edited["offload"]["layers"]["placed"] += 1
    for data in (without, edited):
        write(folder, data)
        assert result(folder) == "altered"


@pytest.mark.parametrize("evidence_format", [2, 4])
def test_an_old_deep_run_had_the_quick_cases_under_another_name(tmp_path, evidence_format):
    data = read(folder := unpack_samples(tmp_path, evidence_format) / "software")
    data["recipe"]["witnesses"]["arithmetic"] = "on"
    (folder / "arithmetic.quick.observed.json").rename(folder / "arithmetic.cases.observed.json")
    data["files"]["arithmetic.cases.observed.json"] = data["files"].pop("arithmetic.quick.observed.json")
    next(each for each in data["checks"] if each["name"] == "arithmetic.quick")["name"] = "arithmetic"
    write(folder, data)
    assert result(folder) == "sound"
