"""What the report says first: can we ship, why not, and since when."""

import random
import re
import shlex
from datetime import UTC, datetime

import pytest

from harness import load_recipe
from harness.records.diff import diff
from harness.records.store import load_record
from harness.release.pages.changes import steps_in
from harness.reports.screens.speed import of_differences
from harness.schema.record import Difference
from tests.support.nights import commit_on, write_nights
from tests.support.records import captured, failing, read, write_run


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


def test_only_the_gate_says_yes_and_no_filter_hides_a_gap(harness, runnable_project, tmp_path):
    (tmp_path / "m.yaml").write_text("recipes: [cpu, cuda]")
    flags = runnable_project.flags
    harness("matrix", "m.yaml", "--only", "cpu", *flags, code=0)
    assert harness("report", code=0).stdout.startswith("Can we ship? Not known")
    assert "No: there is no passing record for cuda" in harness("report", "m.yaml", *flags, "--backend=cpu").stdout
    assert 'failures="1"' in harness("report", "m.yaml", *flags, "--format=junit").stdout
    assert "::error title=cuda" in harness("report", "m.yaml", *flags, "--format=github").stdout
    (tmp_path / "m.yaml").write_text("recipes: [cpu, cuda]\nwaivers: [{cell: cuda, reason: Away, until: 2999-01-01}]")
    shown = harness("report", "m.yaml", *flags, code=0).stdout
    assert shown.startswith("Can we ship? Yes")
    assert "waived until 2999-01-01: Away" in shown
    harness.verify("cpu", *flags, settings=["run.seed=1"], env={"STAND_IN_REPLY": "no"}, code=1)
    shown = harness("report", "m.yaml", *flags, "--verdict=pass", code=0).stdout
    assert (shown.startswith("Can we ship? Look first"), "the canary said 'no'" in shown) == (True, True)
    assert harness("report", "--verdict=pass", code=0).stdout.startswith("Can we ship? No:")
    max(tmp_path.glob("logs/2*/record.json"), key=lambda path: path.stat().st_mtime).write_text("{")
    assert not harness("report", "m.yaml", *flags, code=0).stdout.startswith("Can we ship? Yes")


def test_the_commits_are_those_of_todays_cause(harness, logs):
    write_nights(
        logs, nights=8, change=lambda night: {3: failing(class_="timeout")}.get(night, failing() if night > 3 else {})
    )
    shown = harness("report", code=0).stdout
    assert f"--good {commit_on(2)} --bad {commit_on(4)}" in shown
    assert "Before that it failed as timeout." in shown


def test_a_failed_comparison_stands_until_the_same_pair_passes(harness, logs):
    sample = read(captured("cpu", logs))

    def compare(with_commit, **parts):
        source = sample["source"] | {"commit": commit_on(with_commit)}
        b = write_run(logs, sample, load_recipe("cpu", pin=commit_on(with_commit)), datetime.now(UTC), source=source)
        comparison = {"a": "a", "b": b.name, "threshold": 0.05}
        write_run(logs, sample, load_recipe("cpu"), datetime.now(UTC), kind="compare", comparison=comparison, **parts)
        return "FAIL, compare" in harness("report", code=0).stdout

    assert [compare(1, **failing("bench", "performance")), compare(2), compare(1)] == [True, True, False]


def test_a_long_value_is_shown_where_it_differs():
    (row,) = of_differences([Difference(topic="cpu", a="AVX " * 40, b="AVX " * 40 + "AMX")])
    assert (row["A"].endswith("AVX "), row["B"].endswith("AVX AMX")) == (True, True)


def test_a_failure_comes_with_its_commits_and_a_command_that_loads(harness, logs):
    write_nights(logs, nights=8, change=lambda night: failing() if night >= 5 else {})
    shown = harness("report", code=0).stdout
    assert re.search(r"cpu@master +FAIL +crash: planted", shown)
    assert f"the commit, {commit_on(4)[:12]}..{commit_on(5)[:12]}" in shown
    command = shlex.split(re.search(r"llama-harness bisect .*", shown)[0])
    assert command[3:] == ["--trust-record", "--good", commit_on(4), "--bad", commit_on(5)]
    assert load_recipe(command[2], trust_record=True).backend == "cpu"


def test_a_step_in_speed_names_what_changed_with_it(harness, logs):
    host = read(captured("served", logs.parent / "samples"))["host"]

    def with_driver(night):
        return {"host": host | {"gpus": [{"vendor": "nvidia", "name": "A", "driver": "580" if night >= 12 else "570"}]}}

    write_nights(logs, nights=20, speed=lambda night: 80 if night >= 12 else 100, change=with_driver)
    (line,) = re.findall(r"\d+% slower.*", harness("report", code=0).stdout)
    assert f"{commit_on(11)[:12]}..{commit_on(12)[:12]}; the driver, from 570 to 580." in line


def test_steps_of_a_tenth_are_found_in_noise_of_a_twentieth():
    noise = random.Random(0)

    def found(step, at):
        return steps_in([noise.gauss(1, 0.05) * (step if night >= at else 1) for night in range(30)])

    places = [noise.randint(8, 22) for _ in range(200)]
    assert sum(any(abs(each.start - at) <= 4 for each in found(0.9, at)) for at in places) >= 180
    assert sum(bool(found(1, 0)) for _ in range(200)) <= 10


def test_one_disturbed_night_is_no_step():
    assert steps_in([100, 101, 99, 100, 40, 100, 101, 99, 100, 100]) == []
    assert steps_in([100] * 12) == []


def test_a_model_that_does_not_convert_does_not_paint_its_backend(harness, logs):
    sample = read(captured("cpu", logs))
    recipe = load_recipe("cpu", model="other.gguf")
    write_run(logs, sample, recipe, datetime.now(UTC), **failing("model", "model-compatibility"))
    shown = harness("report", code=0).stdout
    assert re.search(r"commit +cpu +model files\n +f5e6915c28f1 +PASS +FAIL\n", shown)
    assert shown.startswith("Can we ship? No")


def test_a_failed_server_is_not_hidden_by_another_that_passed(harness, logs):
    sample = read(captured("cpu", logs))
    for port, parts in ((1, failing("server")), (2, {})):
        server = {"url": f"http://127.0.0.1:{port}"}
        write_run(logs, sample, load_recipe("cpu"), datetime.now(UTC), kind="check-server", server=server, **parts)
    assert re.search(r"127.0.0.1:1.* FAIL, check-server +crash: planted", harness("report", code=0).stdout)


def test_a_page_has_no_chart_of_one_point_and_links_to_the_logs(harness, logs, tmp_path):
    folder = captured("served", logs)
    harness("report", "--output", "site/report.html", code=0)
    page = (tmp_path / "site/report.html").read_text()
    assert "<figure" not in page
    assert f'href="./../logs/{folder.name}/run.log"' in page
    assert read(folder)["model"]["sha256"] in page


def test_diff_counts_the_options_against_a_side_that_has_none(logs):
    built = load_record(captured("cpu", logs))
    given = built.model_copy(update={"build": built.build.model_copy(update={"options": {}})})
    assert [(each.topic, each.b) for each in diff(built, given)] == [("build options", None)]
