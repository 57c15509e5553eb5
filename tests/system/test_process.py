"""Children, their descendants and their exit statuses."""

import errno
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from harness.system import process
from tests.support.command import wait_for

LEAVES = """if True:
    import subprocess, sys
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    child = subprocess.Popen(["nohup", "sleep", "60"], start_new_session=sys.argv[1] == "new", **quiet)
    open("pid", "w").write(str(child.pid))
"""
CRASH = ["sh", "-c", "kill -TERM $$"]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_on_terminal(argv):
    with process.on_terminal(argv, env={"PATH": "/usr/bin:/bin"}, cwd=Path(), log=Path("log"), logged_fds=[2]) as child:
        wait_for(lambda: not child.isalive())
        return child.exitstatus or -(child.signalstatus or 0)


def run_beside(argv):
    with Path("log").open("ab") as log:
        child = process.launch(argv, env={"PATH": "/usr/bin:/bin"}, cwd=Path(), log=log)
    status = child.wait(60)
    process.end_tree(child.pid)
    process.release(child.pid)
    return status


def run_to_end(argv):
    return process.run(argv, timeout=60).status


@pytest.fixture(params=[run_to_end, run_on_terminal, run_beside])
def run(request):
    return request.param


@pytest.mark.parametrize("session", ["same", "new"])
def test_a_child_that_exits_0_leaves_nothing_running(run, session):
    assert run([sys.executable, "-c", LEAVES, session]) == 0
    assert not is_running(int(Path("pid").read_text()))


def test_a_daemon_that_the_user_starts_meanwhile_stays():
    daemons = []
    process.run(
        ["true"],
        timeout=60,
        started=lambda _: daemons.append(subprocess.Popen(["sleep", "60"], start_new_session=True)),
    )
    with daemons[0] as daemon:
        assert daemon.poll() is None
        daemon.kill()


def test_a_submitted_job_stays():
    Path("sbatch").symlink_to("/bin/sh")
    job = int(process.run([Path("sbatch").absolute(), "-c", "sleep 60 & echo $!"], timeout=60).output)
    assert is_running(job)
    psutil.Process(job).kill()


def test_an_ignored_sigchld_hides_no_crash_and_is_restored(run):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert run(CRASH) == pool.submit(run, CRASH).result() == -signal.SIGTERM
        assert subprocess.call(CRASH) == 0
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_status_that_other_code_collects_is_no_success():
    assert not process.run(CRASH, timeout=60, started=lambda pid: psutil.Process(pid).wait()).ok


def test_why_a_child_cannot_start():
    assert process.run(["/no/such/program"], timeout=60).errno == errno.ENOENT
    assert process.run(["true", "x" * (8 << 20)], timeout=60).errno == errno.E2BIG
    assert process.run(["sh", "-c", "exit 127"], timeout=60).errno is None


def test_the_logged_command_has_no_secret():
    process.run(["true", "--api-key", "short", "--password=other"], timeout=60, log=Path("log"))
    assert Path("log").read_text() == "$ true --api-key '[hidden]' '--password=[hidden]'\n"


def test_closed_standard_descriptors():
    script = "from harness.system import process as p; exit(p.run(['sh', '-c', 'echo 7'], timeout=60).output != '7\\n')"
    assert subprocess.call(["sh", "-c", '"$@" <&- >&- 2>&-', "-", sys.executable, "-c", script]) == 0


def test_an_interrupt_while_a_child_starts_leaves_no_child(monkeypatch):
    started = []

    def start_and_interrupt(*args, **options):
        started.append(subprocess.Popen(*args, **options))
        raise KeyboardInterrupt

    monkeypatch.setattr(process, "_Child", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        process.run(["sleep", "60"], timeout=60)
    assert started[0].wait(5) == -signal.SIGKILL


@pytest.mark.parametrize("handling", ["raise", "raise ValueError('wrapped by a library')"])
def test_a_signal_outside_a_command_exits_130_without_a_traceback(handling):
    script = f"""if True:
    import os, time, harness.cli.main as cli
    def app(**_):
        try:
            exec("os.kill(os.getpid(), 15); time.sleep(60)")
        except KeyboardInterrupt:
            {handling}
    cli.app = app
    cli.main()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (130, b"")
