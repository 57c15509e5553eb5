import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.checks.ending import judge_death
from harness.features.speed.checks.bisection import answer_to, is_the_hosts_fault, next_to_try, suspects
from harness.parsers.llama_log import read_facts
from harness.schema.results import Check, Failure
from harness.system import logfile
from tests.support.command import COMMAND
from tests.support.project import CMAKE


@given(st.integers(1, 40), st.data())
def test_the_first_bad_commit_is_among_the_suspects(count, data):
    first_bad = data.draw(st.integers(1, count))
    skipped = data.draw(st.sets(st.integers(1, count), max_size=3)) - {count}
    commits, answers = [str(n) for n in range(count + 1)], {"0": "good", str(count): "bad"}
    while commit := next_to_try(suspects(commits, answers), answers):
        answers[commit] = "skipped" if int(commit) in skipped else "bad" if int(commit) >= first_bad else "good"
    left = suspects(commits, answers)
    assert str(first_bad) in left
    assert len(left) == 1 or {first_bad, first_bad - 1} & skipped
    assert skipped or len(answers) - 2 <= count.bit_length()


@pytest.mark.parametrize(
    ("question", "class_", "stage", "answer"),
    [
        ("build", "build-environment", "build", "bad"),
        ("output", "build-environment", "build", "skipped"),
        ("output", "crash", "run", "bad"),
        ("placement", "device", "run", "bad"),
        ("placement", "crash", "run", "skipped"),
        ("score", "output", "server", "skipped"),
        ("speed", "placement", "bench", "skipped"),
    ],
)
def test_a_failure_of_another_kind_is_skipped(question, class_, stage, answer):
    failure = Failure(class_=class_, stage=stage, summary="", hint="")
    assert answer_to(question, failure, [Check(name="build", status="pass", detail="")]) == answer


def stop_after_both_ends(args):
    with subprocess.Popen([*COMMAND, *args], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as first:
        next(line for line in first.stderr if " is good" in line)
        first.send_signal(signal.SIGINT)
        first.stderr.read()
    assert first.returncode == 130


def test_a_broken_build_is_found_and_a_stopped_search_goes_on(harness, project, tmp_path):
    good = project.head
    commits = [project.commit({"llama.c": text}) for text in ("int answer(void) { return 1; }", "?", "??")]
    args = ["bisect", "--good", good, "--bad", "master", "--on", "build", "--source", project.path, "--csv", "out.csv"]
    stop_after_both_ends(args)
    result = harness(*args, "--json", code=0)
    assert result.json["bisection"]["first_bad"] == [commits[1]]
    assert "Resuming after the 2 steps" in result.json["notices"][0]
    assert commits[1] in (tmp_path / "out.csv").read_text()
    assert (project.git("status", "--porcelain"), project.git("rev-parse", "HEAD")) == ("", commits[2])


def test_a_stopped_search_starts_again_if_an_input_file_has_changed(harness, project, tmp_path):
    good, template = project.head, tmp_path / "chat.jinja"
    for text in ("?", "??"):
        project.commit({"llama.c": text})
    template.write_text("one")
    args = ["bisect", "--good", good, "--bad", "master", "--on", "build", "--source", project.path]
    stop_after_both_ends(args := [*args, f"--set=server.template={template}"])
    template.write_text("another")
    assert "Resuming" not in harness(*args, code=0).stderr


@pytest.mark.parametrize(("number", "is_the_hosts"), [(signal.SIGKILL, True), (signal.SIGSEGV, False)])
def test_a_kill_is_not_the_commits_fault(tmp_path, number, is_the_hosts):
    (log := tmp_path / "run.log").touch()
    facts = read_facts(logfile.from_file(log), "text")
    assert is_the_hosts_fault(judge_death("llama-cli", -number, facts, 1).failure) == is_the_hosts


@pytest.mark.parametrize("words", ["No space left on device", "Killed signal terminated program cc1"])
def test_the_hosts_trouble_stops_the_search_and_is_not_kept(harness, project, tmp_path, words):
    good, trouble = project.head, tmp_path / "trouble"
    trouble.touch()
    project.commit({"CMakeLists.txt": f'{CMAKE}if(EXISTS "{trouble}")\nmessage(FATAL_ERROR "{words}")\nendif()\n'})
    args = ["bisect", "--good", good, "--bad", "master", "--on", "build", "--source", project.path, "--json"]
    assert harness(*args, code=3).json["bisection"]["steps"] == []
    trouble.unlink()
    assert [step["answer"] for step in harness(*args, code=4).json["bisection"]["steps"]] == ["good"]


def test_a_good_commit_on_a_side_branch_is_refused(harness, project):
    fork = project.head
    project.git("checkout", "--quiet", "-b", "side")
    good = project.commit({"README": "fine"})
    project.git("checkout", "--quiet", "master")
    project.commit({"llama.c": "?"})
    project.git("merge", "--quiet", "--no-edit", "side")
    result = harness("bisect", "--good", good, "--bad", "master", "--source", project.path, "--json", code=1)
    assert fork[:12] in result.failure["hint"]


def test_a_good_end_without_a_speed_is_named(harness, project):
    good = project.commit({"CMakeLists.txt": "?"})
    flags = ["--bad", project.commit({"CMakeLists.txt": CMAKE}), "--on", "speed", "--source", project.path]
    assert f"--good {good[:12]} cannot be measured" in harness("bisect", "--good", good, *flags, code=4).stdout


def test_ends_that_are_not_what_they_are_called(harness, project):
    good, later = project.head, project.commit({"README": "fine"})
    flags = ["--on", "build", "--source", project.path]
    assert "is not bad on build" in harness("bisect", "--good", good, "--bad", later, *flags, code=4).stdout
    assert "not an ancestor" in harness("bisect", "--good", later, "--bad", good, *flags, code=1).stdout
