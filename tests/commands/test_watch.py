"""`watch` around programs without llama.cpp. One of them replays a trace."""

import json
import os
import signal
import subprocess
import sys

import pytest

from harness import load_record
from harness.commands.watch import watch as run_watch
from harness.records.history import entries_of
from harness.records.store import gather
from harness.system import host
from harness.system.progress import SILENT
from tests.records.test_audit_derives_every_check import assert_each_deleted_check_is_found, assert_each_loss_is_found
from tests.support import traces
from tests.support.command import COMMAND, need_linux
from tests.support.watching import REPLAY, watch

COUNT_SIGNALS = """\
import signal, time
got = []
signal.signal(signal.SIGINT, lambda *_: got.append(1))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.5)
print(len(got))
raise SystemExit(1)
"""


@pytest.fixture
def replay(tmp_path, canary):
    """The command of a program that reports a full offload to lavapipe, and then runs `more`."""
    weights = {"CPU_Mapped": traces.EMBEDDING, "Vulkan0": traces.BODY}
    load = traces.load(weights, canary, description="llvmpipe", stat=canary.stat())
    (tmp_path / "replayed").write_text(load + traces.graph(traces.product("Vulkan0"), kv="Vulkan0"))
    return lambda more="": [sys.executable, "-S", "-c", REPLAY + more]


def test_a_record_is_audited_reported_and_compared_and_is_of_no_cell(harness, replay, tmp_path):
    passed = watch(harness, *replay(), "--api-key", "a-secret-key", code=0)
    failed = watch(harness, *replay("sys.exit(7)"), code=1)
    assert (failed.failure["class"], failed.json["watch"]["status"]) == ("crash", 7)
    folder = harness.folder(passed)
    assert not any("a-secret-key" in path.read_text() for path in folder.iterdir())
    assert_each_loss_is_found(folder, ["watch.trace.jsonl", "watch.observed.json"])
    assert_each_deleted_check_is_found(folder, [check["name"] for check in passed.json["checks"]])
    assert {run["status"] for run in harness("report", "--json").json["runs"]} == {"pass", "fail"}
    assert "command" in {
        each["topic"] for each in harness("diff", folder, harness.folder(failed), "--json").json["differences"]
    }
    assert entries_of(gather([tmp_path / "logs"])) == []


def test_a_program_without_a_model_keeps_its_streams(harness):
    need_linux("macOS preloads nothing into its own sh")
    result = harness("watch", "sh", "-c", 'cat; echo "$1" >&2', "sh", "--json", stdin=b"in\xc3\xa9", code=4)
    assert (result.stdout, result.stderr.split("\n")[0]) == ("iné", "--json")
    assert "loaded no model" in result.stderr


def test_a_child_that_outlives_the_program_is_followed(harness, replay):
    need_linux("macOS preloads nothing into its own sh")
    watch(harness, "sh", "-c", '(sleep 0.3; "$@") &', "sh", *replay(), code=0)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_program_once(replay, tmp_path, send):
    argv = [*COMMAND, "watch", "--", *replay(COUNT_SIGNALS)]
    watcher = subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, start_new_session=True)
    assert watcher.stdout.readline() == "ready\n"
    send(watcher.pid, signal.SIGINT)
    assert (watcher.communicate()[0], watcher.returncode) == ("1\n", 0)
    assert load_record(next(tmp_path.glob("logs/*"))).watch.stopped_by == "user"


def test_a_crash_while_stopping_is_a_crash(replay):
    script = "import signal\nsignal.signal(15, lambda *_: os.abort())\nos.kill(os.getppid(), 15)\nsignal.pause()"
    done = subprocess.run([*COMMAND, "watch", "--json", "--", *replay(script)], capture_output=True, check=False)
    assert json.loads(done.stdout)["failure"]["class"] == "crash"


@pytest.mark.parametrize("args", [["--enforce", "true"], ["no-such-program"], ["--set", "run.tokens=1", "true"]])
def test_bad_input_starts_nothing(harness, tmp_path, args):
    harness("watch", *args, code=2)
    assert list(tmp_path.iterdir()) == []


def test_a_daemon_without_an_environment_is_awaited(harness, replay, tmp_path):
    need_linux("only Linux hands orphans to a process that asks")
    watch(harness, "sh", "-c", '"$@"; setsid -f env -i sh -c "sleep 0.5; : > done" >&- 2>&-', "sh", *replay(), code=0)
    assert (tmp_path / "done").exists()


def test_a_signal_that_is_ignored_excuses_no_failure(replay):
    program = replay("import time; os.kill(os.getppid(), 1); time.sleep(0.5); sys.exit(1)")
    done = subprocess.run(["nohup", *COMMAND, "watch", "--json", "--", *program], capture_output=True, check=False)
    assert json.loads(done.stdout)["failure"]["class"] == "crash"


def test_secrets_in_any_programs_arguments_are_hidden(harness, replay):
    words = ["api_key=planted-1", '{"apiKey": "planted-2"}', "--openai-key", "planted-3", "-u", "ada:planted"]
    words.append("f(hf_planted0123456789abcdef)")
    result = watch(harness, *replay(), *words, "--max-tokens=12345678", code=0)
    assert "planted" not in result.stdout
    assert result.json["watch"]["argv"][-1] == "--max-tokens=12345678"


def test_the_program_keeps_the_c_locale(harness):
    need_linux("macOS sets a locale of its own")
    env = {"LANG": "C", "LC_ALL": "", "LC_CTYPE": ""}
    assert harness("watch", "printenv", "LC_CTYPE", env=env, code=4).stdout == "\n"


def test_a_script_that_cannot_start_is_bad_input(harness, tmp_path):
    (tmp_path / "script").write_text("#!/no/such/shell\n")
    (tmp_path / "script").chmod(0o755)
    assert "#!/bin/sh" in harness("watch", "./script", code=2).stderr


SIGNAL = "import signal, time\nsignal.signal(1, lambda *_: None)\nos.kill({}, {})\ntime.sleep(0.6)\nsys.exit({})"


@pytest.mark.parametrize(
    ("whom", "number", "status", "code"),
    [("getppid", 15, 0, 0), ("getpid", 15, 0, 4), ("getppid", 1, 0, 0), ("getppid", 1, 1, 1), ("getpid", 0, 143, 4)],
    ids=["stopped through watch", "stopped from elsewhere", "reloads", "reloads and fails", "exits with 143"],
)
def test_only_a_signal_that_watch_got_and_that_ended_the_program_excuses_it(
    harness, replay, whom, number, status, code
):
    watch(harness, *replay(SIGNAL.format(f"os.{whom}()", number, status)), code=code)


@pytest.mark.parametrize(("status", "code"), [(0, 0), (3, 4), (255, 4), ("os.kill(os.getpid(), 15)", 4)])
def test_the_status_of_a_worker_that_outlives_its_parent_counts(harness, replay, status, code):
    need_linux("only Linux hands orphans to a process that asks")
    watch(harness, "setsid", "-f", *replay(f"sys.exit({status})"), code=code)


@pytest.mark.parametrize(("is_for_memory", "verdict"), [(False, "pass"), (True, "inconclusive")])
def test_a_worker_that_is_killed(replay, tmp_path, monkeypatch, is_for_memory, verdict):
    need_linux("macOS preloads nothing into its own sh")
    monkeypatch.setattr(host, "oom_kills", lambda: int(is_for_memory and (tmp_path / "killed").exists()))
    argv = ["sh", "-c", '"$@"; true', "sh", *replay("open('killed', 'w'); os.kill(os.getpid(), 9)")]
    asked = {"offload": None, "backend": None, "overrides": (), "enforce": False, "stdout_to_stderr": False}
    assert run_watch(argv, tmp_path / "logs", SILENT, **asked).verdict == verdict
