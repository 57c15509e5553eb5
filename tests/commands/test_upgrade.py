"""`compare`, `bisect` and a matrix with `production`, on a history of the stand-ins in which the default port moves."""

import html
import json
import shlex
import shutil
from dataclasses import replace

import pytest

from tests.records.test_audit_derives_every_check import (
    EVIDENCE,
    assert_each_deleted_check_is_found,
    assert_each_loss_is_found,
)

PARTS = "flags,defaults,api"


@pytest.fixture
def history(runnable_project, stand_ins, canary, tmp_path):
    """The commit in production, a harmless one, the one that moves the port, and a later one."""
    captures = shutil.copytree(stand_ins.folder / "captures", tmp_path / "moved/captures")
    text = (captures / "server-help.txt").read_text()
    (captures / "server-help.txt").write_text(text.replace("(default: 9931)", "(default: 8000)"))
    shutil.copy(canary, tmp_path / "model.gguf")
    recipe = (
        tmp_path / "recipes/cpu.yaml"
    ).read_text() + f"server: {{command: llama-server -m {tmp_path}/model.gguf}}\n"
    (tmp_path / "served.yaml").write_text(recipe)
    changes = [{"README": "one"}, replace(stand_ins, folder=captures.parent).sources(), {"README": "two"}]
    return [runnable_project.head, *map(runnable_project.commit, changes)]


def test_the_command_that_compare_prints_finds_the_commit(harness, history, tmp_path):
    flags = ["--recipe", "served.yaml", "--source", "upstream", "--parts", PARTS, "--output", "answer.md"]
    said = harness("compare", history[0], history[-1], *flags, code=1).stdout
    markdown = html.unescape((tmp_path / "answer.md").read_text())
    for text in (said, markdown):
        assert "the default port is 8000, and was 9931" in text
    command = said[said.index("llama-harness bisect") :].splitlines()[0]
    assert command.endswith("--on defaults.port")
    assert command in markdown
    found = harness(*shlex.split(command)[1:], "--json", code=0)
    assert found.json["bisection"]["first_bad"] == [history[2]]
    assert harness.audit(found) == ("sound", "pass")


def test_a_night_and_the_gate_hold_each_cell_to_production(harness, history, tmp_path):
    production, healthy, moved, _ = history

    def write_matrix(pin, held=True, accept=()):
        settings = [f"compare.parts=[{PARTS}]", f"compare.accept={json.dumps(accept)}"]
        matrix = {"recipes": "served.yaml", "pins": pin, "source": "upstream", "rules": [{"set": settings}]}
        (tmp_path / "m.yaml").write_text(json.dumps(matrix | ({"production": production} if held else {})))

    def night(code):
        (cell,) = harness("matrix", "m.yaml", "--json", code=code).json["cells"]
        return json.loads((tmp_path / "logs" / cell["record"] / "record.json").read_text())

    def is_open():
        return harness("gate", "m.yaml").code == 0

    write_matrix(healthy)
    record = night(0)
    assert ("production", "pass") in [(each["name"], each["status"]) for each in record["checks"]]
    copy = shutil.copytree(tmp_path / "logs" / record["id"], tmp_path / "copy")
    assert_each_loss_is_found(copy, EVIDENCE["production"])
    assert_each_deleted_check_is_found(copy, ["production"])
    assert is_open()

    write_matrix(moved, held=False)
    night(0)
    assert is_open()
    write_matrix(moved)
    assert not is_open(), "that pass was not held to production"
    assert "the default port is 8000" in night(1)["failure"]["summary"]
    assert not is_open()

    write_matrix(moved, accept=[{"change": "defaults.port", "reason": "The proxy follows it.", "until": "2999-01-01"}])
    night(0)
    assert is_open()
