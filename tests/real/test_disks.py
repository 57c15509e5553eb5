"""A full disk and a read-only cache, as real mounts in a namespace of their own."""

import json
import shlex
import shutil
import subprocess

import pytest

from tests.support.command import COMMAND, Harness, lacking, need

pytestmark = pytest.mark.long


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    """Run the command once after each change to a small disk, ./disk. Return its exit codes, screens and JSON."""
    if subprocess.run([need("unshare"), "-rm", "true"], check=False).returncode:
        lacking("user namespaces are switched off")
    (tmp_path / "disk").mkdir()

    def run(args, *changes):
        command = shlex.join([*COMMAND, *map(str, args), "--json"])
        steps = [f"mount -o remount,{how} disk; {command} >{n}.out 2>{n}.err; echo $?" for n, how in enumerate(changes)]
        script = "; ".join(["mount -t tmpfs none disk || exit", *steps])
        codes = subprocess.check_output(["unshare", "-rm", "sh", "-c", script]).split()
        read = lambda name: (tmp_path / name).read_text()  # noqa: E731
        return [(int(code), read(f"{n}.err"), json.loads(read(f"{n}.out"))) for n, code in enumerate(codes)]

    return run


def assert_names_the_disk(result, cause="No space left on device"):
    code, screen, _ = result
    assert (code, "Traceback" in screen, cause in screen) == (3, False, True), screen


@pytest.mark.parametrize("kib", [4, 16, 40, 64, 80, 100, 140, 180, 220, 260, 300])
def test_a_cache_that_fills_up_at_any_point(on_disk, project, monkeypatch, kib):
    monkeypatch.setenv("LLAMA_HARNESS_CACHE", "disk")
    full, again = on_disk(["build", "cpu", *project.flags], f"size={kib}k", "size=50m")
    assert_names_the_disk(full)
    assert (again[0], again[2]["build"]["reused"]) == (0, False)


@pytest.mark.parametrize("kib", [4, 16, 48, 64, 100, 150, 200, 300])
def test_a_log_folder_that_fills_up_at_any_point(on_disk, cpu_build, kib):
    full, again = on_disk(["verify", "--set", "server={}", "--logs", "disk"], f"size={kib}k", "size=50m")
    assert_names_the_disk(full)
    assert again[0] == 0


def test_a_read_only_cache(on_disk, project, monkeypatch):
    monkeypatch.setenv("LLAMA_HARNESS_CACHE", "disk")
    cold, _, warm = on_disk(["build", "cpu", *project.flags], "ro", "rw", "ro")
    assert_names_the_disk(cold, "Read-only file system")
    assert (warm[0], warm[2]["build"]["reused"]) == (0, True)


@pytest.mark.real
@pytest.mark.parametrize("removed", ["nothing", "locks"])
@pytest.mark.usefixtures("no_arithmetic")
def test_a_read_only_cache_that_holds_only_the_build(harness, runnable_project, tmp_path, monkeypatch, removed):
    monkeypatch.setenv("LLAMA_HARNESS_CACHE", str(tmp_path / "cache"))
    harness("build", "cpu", *runnable_project.flags, code=0)
    for name in ("canary", removed):
        shutil.rmtree(tmp_path / "cache" / name, ignore_errors=True)
    read_only = ["unshare", "-rm", "sh", "-c", 'mount --bind -o ro cache cache && exec "$@"', "sh", *COMMAND]
    assert Harness(tmp_path, read_only).verify("cpu", *runnable_project.flags, code=0).json["build"]["reused"]
