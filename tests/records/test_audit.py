import base64
import json
import subprocess
import tarfile

import pytest
from google.protobuf.json_format import Parse, ParseDict
from in_toto_attestation.predicates.provenance.v1.provenance_pb2 import Provenance
from in_toto_attestation.predicates.test_result.v0 import test_result_pb2
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement

from harness import HarnessError, load_recipe
from harness.records import store
from harness.records.diff import diff
from harness.system import files
from harness.verdicts.audit import audit
from tests.support.command import FIXTURES, TAR_FILTER, need
from tests.support.records import captured, into_a_pass, read, write


def result(folder):
    return audit(store.read(folder)).result


def test_stored_runs_of_format_1_stay_sound(tmp_path):
    with tarfile.open(FIXTURES / "format1/runs.tar.xz") as archive:
        archive.extractall(tmp_path / "runs", **TAR_FILTER)
    found = {folder.name: audit(store.read(folder)) for folder in (tmp_path / "runs").iterdir()}
    assert {name: (each.result, each.verdict) for name, each in found.items()} == {
        "cpu": ("sound", "pass"),
        "software": ("sound", "pass"),
        "fallback": ("sound", "fail"),
        "served": ("sound", "pass"),
    }
    assert {"placement", "canary", "tokenizer", "server.template", "server.score", "bench"} <= set(
        found["served"].derived
    )


def test_a_changed_or_missing_log(harness, tmp_path):
    folder = captured("cpu", tmp_path / "logs")
    harness("audit", folder / "record.json", code=0)
    with (folder / "run.log").open("a") as log:
        log.write(" ")
    (folder / "help.log").unlink()
    assert harness("audit", folder, "--json", code=1).json["problems"] == ["help.log is missing", "run.log was changed"]


def without_evidence(data):
    into_a_pass(data)
    data |= {"files": {}, "checks": data["checks"][:1]}


def as_a_bisection(data):
    into_a_pass(data)
    data |= {"kind": "bisect", "checks": [{"name": "bisect", "status": "pass", "detail": ""}]}
    del data["files"]["run.observed.json"]


def with_another_device(data):
    data["offload"]["devices"][0] |= {"description": "NVIDIA H100", "software": False}


@pytest.mark.parametrize("seal", [False, True], ids=["edited", "edited and sealed again"])
@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("fallback", lambda data: data.update(verdict="pass")),
        ("fallback", into_a_pass),
        ("fallback", without_evidence),
        ("fallback", as_a_bisection),
        ("software", with_another_device),
        ("software", lambda data: data["source"].update(commit="1" * 40)),
        (
            "served",
            lambda data: [each.update(status="confirmed") for each in data["checks"] if "token" in each["name"]],
        ),
        ("software", lambda data: data["recipe"]["witnesses"].update(driver="required")),
        ("served", lambda data: data["recipe"]["server"]["held_out"].update(expected=1, margin=0)),
        ("cpu", lambda data: data["files"].update({"../cpu": "0"}) or data["build"].update(files={})),
    ],
)
def test_an_edit_is_found(tmp_path, name, edit, seal):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/cpu").touch()
    data = read(folder := captured(name, tmp_path / "logs"))
    edit(data)
    write(folder, data, seal)
    assert result(folder) == "altered"


def test_an_older_harness_that_judged_otherwise_is_not_called_tampering(harness, tmp_path):
    folder = captured("fallback", tmp_path / "logs", change=lambda data: into_a_pass(data) or data.update(judge="old"))
    found = harness("audit", folder, "--json", code=4).json
    assert (found["result"], "gives fail for placement" in found["problems"][0]) == ("judged otherwise", True)


def test_evidence_in_another_harnesss_form_is_not_called_tampering(tmp_path):
    folder = captured("cpu", tmp_path / "logs")
    path = folder / "run.observed.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"new": 1}))
    write(folder, read(folder) | {"judge": "other"})
    assert result(folder) == "judged otherwise"


def key_pair(folder, name, algorithm=("ed25519",)):
    private, public = folder / f"{name}.pem", folder / f"{name}.pub"
    subprocess.run([need("openssl"), "genpkey", "-algorithm", *algorithm, "-out", private], check=True)
    subprocess.run(["openssl", "pkey", "-in", private, "-pubout", "-out", public], check=True)
    return private, public


def statements(folder):
    envelopes = map(json.loads, (folder / "attestation.intoto.jsonl").read_text().splitlines())
    return [Parse(base64.b64decode(each["payload"]), statement_pb2.Statement()) for each in envelopes]


def test_statements_are_valid_for_in_totos_library(harness, tmp_path):
    from google.protobuf.json_format import MessageToDict

    folders = [captured(name, tmp_path / "logs") for name in ("cpu", "fallback")]
    harness("attest", *folders, "--key", key_pair(tmp_path, "key")[0], code=0)
    for folder, wanted in zip(folders, ("PASSED", "FAILED"), strict=True):
        build, run = statements(folder)
        for statement in (build, run):
            Statement.copy_from_pb(statement).validate()
        provenance = ParseDict(MessageToDict(build.predicate), Provenance())
        assert provenance.build_definition.resolved_dependencies[0].digest["gitCommit"] == load_recipe().source.commit
        assert {each.name: each.digest["sha256"] for each in build.subject} == read(folder)["build"]["files"]
        test = ParseDict(MessageToDict(run.predicate), test_result_pb2.TestResult())
        assert (test.result, test.configuration[0].digest["sha256"]) == (wanted, files.sha256(folder / "record.json"))


def test_openssl_accepts_the_signature(harness, tmp_path):
    folder, (private, public) = captured("cpu", tmp_path / "logs"), key_pair(tmp_path, "key")
    harness("attest", folder, "--key", private, code=0)
    envelope = json.loads((folder / "attestation.intoto.jsonl").read_text().splitlines()[0])
    kind, payload = envelope["payloadType"].encode(), base64.b64decode(envelope["payload"])
    (tmp_path / "signed").write_bytes(b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload))
    (tmp_path / "sig").write_bytes(base64.b64decode(envelope["signatures"][0]["sig"]))
    check = ["openssl", "pkeyutl", "-verify", "-pubin", "-inkey", public, "-rawin", "-in", "signed", "-sigfile", "sig"]
    assert subprocess.run(check, check=False).returncode == 0


def test_trust_needs_this_key_on_these_bytes(harness, tmp_path):
    folder = captured("cpu", tmp_path / "logs")
    ours, theirs = (
        key_pair(tmp_path, "ours", ("EC", "-pkeyopt", "ec_paramgen_curve:P-256")),
        key_pair(tmp_path, "theirs"),
    )
    harness("attest", folder, "--key", ours[0], code=0)
    harness("audit", folder, "--trust", theirs[1], "--trust", ours[1], code=0)
    harness("audit", folder, "--trust", theirs[1], code=1)
    write(folder, read(folder) | {"notices": ["added later"]})
    assert harness("audit", folder, "--trust", ours[1], "--json", code=1).json["result"] == "untrusted"
    write(folder, read(folder) | {"notices": []}, seal=False)
    assert "Nothing was signed" in harness("attest", folder, "--key", ours[0], code=1).stderr


def test_diff_puts_the_important_things_first(tmp_path):
    a, b = (store.load_record(captured(name, tmp_path / "logs")) for name in ("software", "fallback"))
    assert [each.topic for each in diff(a, b)][:3] == ["verdict", "failure", "placement"]
    assert ("run.args", None, "['-dev', 'none']") in [(each.topic, each.a, each.b) for each in diff(a, b)]
    assert diff(a, a) == ()


def test_a_record_gives_its_recipe_back(tmp_path):
    for name in ("fallback", "served"):
        folder = captured(name, tmp_path / "logs")
        assert load_recipe(folder / "record.json") == store.load_record(folder).recipe


@pytest.mark.parametrize(
    ("section", "setting"),
    [
        ("run", {"env": {"LD_PRELOAD": "/x.so"}}),
        ("run", {"args": ["--rpc", "localhost"]}),
        ("build", {"options": {"CMAKE_C_COMPILER_LAUNCHER": "sh"}}),
        ("build", {"env": {"CC": "other"}}),
        ("source", {"commit": "1" * 40, "from": ["theirs.bundle"]}),
        ("source", {"commit": "1" * 40, "from": ["https://github.com/ggml-org/llama.cpp.git"]}),
        ("source", {"commit": "1" * 40, "from": [{"sdist": "other==1", "sha256": "0" * 64}]}),
    ],
)
def test_a_record_runs_no_programs_unless_it_is_trusted(tmp_path, section, setting):
    folder = captured("cpu", tmp_path / "logs", change=lambda data: data["recipe"][section].update(setting))
    with pytest.raises(HarnessError, match="can run programs"):
        load_recipe(folder)
    assert load_recipe(folder, trust_record=True).backend == "cpu"


@pytest.mark.parametrize(("exit_code", "expected"), [(130, "sound"), (3, "sound"), (4, "altered")])
def test_only_an_attempt_that_was_cut_short_may_leave_its_log_unread(tmp_path, exit_code, expected):
    def cut_short(data):
        checks = [data["checks"][0], {"name": "attempt", "status": "inconclusive", "detail": "interrupted"}]
        data |= {"verdict": "inconclusive", "exit_code": exit_code, "checks": checks}
        del data["offload"]

    assert result(captured("cpu", tmp_path, change=cut_short)) == expected
