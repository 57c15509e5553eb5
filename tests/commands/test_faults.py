"""A llama-cli that misbehaves. These are stand-ins: the real one cannot be made to."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from harness import HarnessError, load_recipe, verify
from harness.features.run.prepare_model import ModelPreparer
from harness.launchers.base import LOCAL
from harness.observers.live_process import from_lsof
from harness.programs import terminal
from harness.programs.clean_environment import Sandbox
from harness.programs.llama_server import Running, serving
from harness.redaction import Secrets
from harness.system import files, process
from harness.system.progress import SILENT
from tests.support.command import COMMAND, need, wait_for

HELP = "\n".join(
    f"{flag}  does something"
    for flag in ["-lv", "-ngl", "--ctx-size", "--n-predict", "--temp", "--seed", "--show-timings"]
)
HANG = "echo got this far >&2; sleep 600 & echo $! > {pid}; wait"


@pytest.fixture
def stand_in(tmp_path):
    def write(script, on_help=f"echo '{HELP}'"):
        program = tmp_path / "bin/llama-cli"
        program.parent.mkdir()
        body = script.format(pid=tmp_path / "pid")
        program.write_text(
            f"#!/bin/bash\nif [[ $1 = --help || $1 = --version ]]; then {on_help}; exit; fi\nset -m\n{body}\n"
        )
        program.chmod(0o755)
        return ["--bin-dir", str(program.parent)]

    return write


def wait_for_child(tmp_path):
    wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    return int((tmp_path / "pid").read_text())


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_timeout_ends_the_tree_and_keeps_the_output(harness, stand_in, tmp_path):
    result = harness.verify(*stand_in(HANG), settings=["run.timeout=1"], code=1)
    assert result.failure["class"] == "timeout"
    assert is_gone(wait_for_child(tmp_path))
    assert "got this far" in (harness.folder(result) / "run.log").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_ends_the_tree_and_leaves_a_record(stand_in, tmp_path, number):
    with subprocess.Popen(
        [*COMMAND, "verify", *stand_in(HANG), "--json"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job may ignore it
    ) as command:
        child = wait_for_child(tmp_path)
        running = json.loads(next(tmp_path.glob("logs/*/record.json")).read_text())
        command.send_signal(number)
        record = json.loads(command.communicate()[0])
    assert (running["verdict"], running["finished"]) == ("inconclusive", None)
    assert (command.returncode, record["verdict"], record["exit_code"]) == (130, "inconclusive", 130)
    assert is_gone(child)
    assert "got this far" in (tmp_path / "logs" / record["id"] / "run.log").read_text()


def test_sigkill_ends_the_tree_and_leaves_an_unfinished_record(stand_in, tmp_path):
    with subprocess.Popen([*COMMAND, "verify", *stand_in(HANG)]) as command:
        child = wait_for_child(tmp_path)
        command.kill()
    wait_for(lambda: is_gone(child))
    record = json.loads(next(tmp_path.glob("logs/*/record.json")).read_text())
    assert (record["verdict"], record["finished"]) == ("inconclusive", None)


@pytest.mark.parametrize(
    ("script", "class_"),
    [
        ("kill -SEGV $$", "crash"),
        ("kill -ILL $$", "runtime-environment"),
        ("kill -KILL $$", "crash"),
        ("echo 'llama_kv_cache: CPU KV buffer size = 999999999.00 MiB'; kill -KILL $$", "allocation"),
        ("echo READY > /dev/tty", "output"),
        ("exec < /dev/null; sleep 20", "timeout"),
    ],
)
def test_each_ending_has_its_class(harness, stand_in, script, class_):
    assert harness.verify(*stand_in(script), settings=["run.timeout=2"], code=1).failure["class"] == class_


def test_a_missing_library(harness, stand_in):
    complaint = "echo 'error while loading shared libraries: libx.so: cannot open shared object file'; exit 127"
    failure = harness.verify(*stand_in("", on_help=complaint), code=1).failure
    assert (failure["class"], failure["summary"]) == ("runtime-environment", "the shared library libx.so is missing")


def test_no_secret_is_kept_and_hidden_inputs_are_removed(harness, stand_in):
    settings = ["run.args=[--hf-token, hf_plantedToken]", "run.env.MY_API_KEY=planted-api-key", "run.env.GGML_X=1"]
    env = {"HF_TOKEN": "planted-in-the-shell", "GGML_Y": "1", "CUDA_VISIBLE_DEVICES": "3"}
    result = harness.verify(*stand_in('echo "$@"; env'), settings=settings, env=env, code=1)
    written = "".join(path.read_text() for path in harness.folder(result).iterdir())
    assert "planted" not in written + result.stdout + result.stderr
    assert "GGML_X=1" in written
    assert "GGML_Y=1" not in written
    assert result.json["run"]["env"].items() >= {"CUDA_VISIBLE_DEVICES": "3", "MY_API_KEY": "[hidden]"}.items()


def test_a_child_that_prints_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr(process, "MAX_OUTPUT_BYTES", 1000)
    assert process.run(["sh", "-c", "while echo more; do :; done"], timeout=60).stopped


@pytest.mark.parametrize("where", ["&2", "/dev/tty"])
def test_a_llama_cli_that_prints_without_end_is_a_timeout(stand_in, monkeypatch, where):
    monkeypatch.setattr(process, "MAX_OUTPUT_BYTES", 10_000)
    monkeypatch.setattr(terminal, "_MAX_SCREEN_BYTES", 10_000)
    failure = verify(bin_dir=stand_in(f"while echo more >{where}; do :; done")[1]).failure
    assert (failure.class_, failure.summary) == ("timeout", "llama-cli printed without end")


def test_a_model_that_is_deleted_before_its_hash_is_known(canary, tmp_path):
    model = shutil.copy(canary, tmp_path / "m.gguf")
    workshop = ModelPreparer(load_recipe(model=model), tmp_path, SILENT, ExitStack())
    prepared = workshop.begin(remember=False)
    model.unlink()
    with pytest.raises(HarnessError) as caught:
        workshop.finish(prepared, None)
    assert caught.value.class_ == "model-file"


def test_lsof_lists_mapped_files_as_macos_needs():
    need("lsof")
    assert psutil.Process().exe() in from_lsof(os.getpid())


def test_a_signal_while_the_server_stops_keeps_its_log(tmp_path, monkeypatch):
    monkeypatch.setattr(Running, "status", lambda self, wait: signal.default_int_handler(signal.SIGINT, None))
    argv, log = ["sh", "-c", "echo loaded; sleep 20"], tmp_path / "server.log"
    with pytest.raises(KeyboardInterrupt), serving(argv, 0, Sandbox(tmp_path, os.environ, LOCAL), log) as running:
        wait_for(lambda: "loaded" in running.log.read_text().splitlines())
    assert "loaded" in log.read_text().splitlines()
    assert running.child.poll() is not None
    assert running.child.pid not in process._trees


def test_a_server_is_not_kept_if_its_log_cannot_be(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: files.raise_if_full(tmp_path, "No space left on device"))
    with (
        pytest.raises(OSError, match="No space"),
        serving(["/bin/sleep", "20"], 0, Sandbox(tmp_path, {}, LOCAL), tmp_path / "log", Secrets(())) as kept,
    ):
        kept.launch.keep = True
    assert kept.child.poll() is not None
