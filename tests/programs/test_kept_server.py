"""The log of a server that may be left running. A shell stands in for the server."""

import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from harness.launchers.base import LOCAL
from harness.launchers.container import Container
from harness.programs.clean_environment import Sandbox
from harness.programs.llama_server import serving
from harness.redaction import Secrets
from harness.system import process
from harness.system.containers import find_image
from tests.support.command import wait_for
from tests.support.images import podman_in
from tests.support.servers import stop

SECRET = "planted-value"
LOG = Path("logs/server.log")
LATER = "until [ -e go ]; do sleep 0.02; done"


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    LOG.parent.mkdir()
    Path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("MY_TOKEN", SECRET)


def serve(script):
    return serving(["sh", "-c", script], 0, Sandbox(Path.cwd(), os.environ, LOCAL), LOG, Secrets((SECRET,)))


def await_text(running, text):
    def has_text():
        with suppress(FileNotFoundError):  # while it is rotated
            return text in running.log.read_text()

    wait_for(has_text)


def writer_of(running):
    live = (each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE)
    return next(each for each in live if str(running.log) in each.cmdline())


@contextmanager
def kept(before, after):
    """Keep a server that has run `before`. It runs `after` once the file `go` exists."""
    with serve(f"{before}; echo loaded; {LATER}; {after}; touch done; exec sleep 60") as running:
        await_text(running, "loaded")
        running.launch.keep = True
    try:
        yield running
    finally:
        running.child.kill()
        running.child.wait()


def test_the_log_is_private_and_has_no_secret_and_its_writer_ends_with_the_server():
    with kept("echo $MY_TOKEN", "printf planted-; sleep 0.1; echo value >&2; echo later") as running:
        writer = writer_of(running)
        assert SECRET not in f"{writer.cmdline()} {writer.environ()}"
        writer.terminate()
        Path("go").touch()
        await_text(running, "later")
    writer.wait(30)
    assert running.log.read_text() == "[hidden]\nloaded\n[hidden]\nlater\n"
    assert [path.stat().st_mode & 0o777 for path in (running.log, running.log.parent)] == [0o600, 0o700]
    assert (list(LOG.parent.iterdir()), LOG.read_text()) == ([LOG], "[hidden]\nloaded\n")


def test_the_log_is_rotated_only_once_the_harness_has_read_it(monkeypatch):
    monkeypatch.setattr(process, "MAX_OUTPUT_BYTES", 400_000)
    with kept("seq 50000", "seq 300000; echo last") as running:
        assert LOG.read_text().split() == [*map(str, range(1, 50001)), "loaded"]
        Path("go").touch()
        await_text(running, "last")
        sizes = {path.name: path.stat().st_size for path in running.log.parent.iterdir()}
        assert sizes.keys() == {"server.log", "server.log.1"}
        assert max(sizes.values()) <= 200_000
        assert running.status() is None


def test_a_server_goes_on_when_its_log_cannot_be_written(monkeypatch):
    monkeypatch.setattr(process, "MAX_OUTPUT_BYTES", 400_000)
    with kept("true", "seq 300000 || exit") as running:
        running.log.unlink()
        running.log.parent.rmdir()
        Path("go").touch()
        wait_for(Path("done").exists)
        assert running.status() is None


def test_a_server_that_is_not_kept_leaves_its_whole_log_and_nothing_else():
    with serve("seq 100000; printf $MY_TOKEN; exit 3") as running:
        assert running.status(wait=30) == 3
    assert LOG.read_text().endswith("100000\n[hidden]")
    assert list(Path("tmp").iterdir()) == []


def test_a_server_that_prints_without_end_is_ended_during_the_checks(monkeypatch):
    monkeypatch.setattr(process, "MAX_OUTPUT_BYTES", 100_000)
    with serve("while seq 10000; do sleep 0.01; done") as running:
        running.status(wait=30)
    assert running.flooded


@pytest.mark.real
def test_a_server_in_a_container_is_kept_with_such_a_log(tmp_path, monkeypatch):
    with podman_in(tmp_path) as podman:
        for name, value in podman.env.items():
            monkeypatch.setenv(name, value)
        podman.image("localhost/shell")
        box = Sandbox(tmp_path, {"MY_TOKEN": SECRET}, Container(*find_image("localhost/shell"), "cpu", ()))
        os.mkfifo(go := tmp_path / "go")
        script = f"trap exit TERM; exec <> {go}; echo loaded; while read line; do echo $MY_TOKEN >&2; done"
        with serving(["/bin/sh", "-c", script], 0, box, LOG, Secrets((SECRET,))) as running:
            await_text(running, "loaded")
            running.launch.keep, writer = True, writer_of(running)
        go.write_text("\n")
        await_text(running, "[hidden]")
        assert podman("inspect", "--format={{.HostConfig.LogConfig.Type}}", *podman.containers()) == "none"
        running.child.terminate()
        running.child.wait(60)
        writer.wait(30)


def test_verify_says_where_the_log_is(harness, stand_ins, tmp_path):
    env = {"TMPDIR": str(tmp_path / "tmp")}
    result = harness.verify("--bin-dir", stand_ins.bin_dir, "--keep-serving", env=env, code=0)
    stop(result.json["server"]["pid"])
    (log,) = tmp_path.glob("tmp/*/server.log")
    assert str(log) in result.stderr
    assert all(path.is_file() for path in harness.folder(result).iterdir())
    harness("audit", harness.folder(result), code=0)
