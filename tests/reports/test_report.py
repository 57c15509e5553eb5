import re

import pytest
from junitparser import Error, Failure, JUnitXml

from tests.support.records import captured, hostile


@pytest.fixture
def logs(tmp_path):
    folder = tmp_path / "logs"
    captured("cpu", folder)
    captured("software", folder, hours_ago=2)
    captured("fallback", folder, change=hostile)
    (captured("cpu", folder, hours_ago=3) / "record.json").write_text("{")
    return folder


def test_the_terminal_has_the_grid_and_lists_the_damaged(harness, logs):
    shown = harness("report", code=0).stdout
    assert re.search(r"commit +cpu +vulkan \(software\)\n +f5e6915c28f1 +PASS +FAIL\n", shown)
    assert "not JSON" in shown
    assert "CPU_Mapped model buffer size" in shown
    assert not any(part in shown for part in ("::error::", "\x1b"))


def test_markdown_keeps_text_as_text(harness, logs):
    shown = harness("report", "--format", "markdown", code=0).stdout
    assert "&#60;script&#62;" in shown
    assert not any(part in shown for part in ("<script", "::error::", "](", "\x1b"))


def test_an_annotation_is_one_command(harness, logs):
    lines = harness("report", "--format", "github", code=0).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["::error", "::warning"]
    assert all("::error" not in line[2:] for line in lines)


def test_junit(harness, logs):
    harness("report", "--output", "report.xml", code=0)
    (suite,) = JUnitXml.fromfile("report.xml")
    results = [type(each) for case in suite for each in case.result]
    assert (suite.tests, results) == (4, [Failure, Error])


def test_filters(harness, logs):
    runs = harness("report", "--backend", "Vulkan", "--verdict", "pass", "--json", code=0).json["runs"]
    assert [(run["backend"], run["status"]) for run in runs] == [("vulkan", "pass")]
    assert harness("report", "--commit", "0000", "--json", code=0).json["runs"] == []


@pytest.mark.parametrize("kind", ["build", "bench"])
def test_a_pass_that_checked_less_does_not_cover_a_failure(harness, tmp_path, kind):
    cell = {"cell": {"id": "vulkan-software@own", "name": None}}
    captured("fallback", tmp_path / "logs", hours_ago=2, change=lambda data: data.update(cell))
    captured("software", tmp_path / "logs", change=lambda data: data.update(cell, kind=kind))
    assert re.search(r"f5e6915c28f1 +FAIL\n", harness("report", code=0).stdout)
    assert harness("report", "--format", "github", code=0).stdout.startswith("::error")
    (tmp_path / "m.yaml").write_text("recipes: vulkan-software")
    assert len(harness("matrix", "m.yaml", "--failed", "--list", "--json", code=0).json["cells"]) == 1


def test_a_pass_whose_log_changed_is_inconclusive(harness, tmp_path):
    (captured("cpu", tmp_path / "logs") / "run.log").write_text("junk")
    assert re.search(r"f5e6915c28f1 +INCONCLUSIVE\n", harness("report", code=0).stdout)


def test_a_pass_whose_model_changed_is_inconclusive(harness, stand_ins, canary, tmp_path):
    (model := tmp_path / "model.gguf").write_bytes(canary.read_bytes())
    harness.verify("cpu", "--bin-dir", stand_ins.bin_dir, "--model", model, code=0)
    assert re.search(r"stand-ins/bin \S+ +PASS\n", harness("report", code=0).stdout)
    model.write_text("another")
    assert re.search(r"stand-ins/bin \S+ +INCONCLUSIVE\n", harness("report", code=0).stdout)
