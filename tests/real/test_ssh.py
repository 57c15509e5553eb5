"""A matrix on hosts that are reached by a real ssh. They build the tiny project, and start with a bare Python."""

import json
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support import model_kinds, models, sshd
from tests.support.command import COMMAND, need, wait_for
from tests.support.stand_ins import StandIns

pytestmark = pytest.mark.real

SECRET = "a-secret-of-the-lab"


@pytest.fixture(scope="module")
def lab():
    with sshd.hosts() as hosts:
        yield hosts


@pytest.fixture(scope="module")
def stand_ins(lab):
    """They replay files, which the hosts' users must be able to read."""
    return StandIns(lab.folder / "stand-ins", "/usr/bin/python3", shutil.copy(StandIns.script, lab.folder)).build()


@pytest.fixture
def write(lab, runnable_project, monkeypatch):
    monkeypatch.setenv("PATH", lab.path)
    (lab.folder / "cut").unlink(missing_ok=True)

    def matrix(hosts, *cells, **more):
        plain = {"recipe": "cpu", "pin": runnable_project.head, "set": []}
        include = [plain | cell | {"set": ["witnesses.arithmetic=off", *cell.get("set", ())]} for cell in cells]
        data = {"source": str(runnable_project.path), "hosts": hosts, "include": include, **more}
        Path("lab.yaml").write_text(json.dumps(data))

    return matrix


def statuses(result):
    return [cell["status"] for cell in result.json["cells"]]


def new_key(path):
    subprocess.run([need("openssl"), "genpkey", "-algorithm", "ed25519", "-out", path], check=True)
    subprocess.run(["openssl", "pkey", "-in", path, "-pubout", "-out", f"{Path(path).name}.pub"], check=True)
    Path(path).chmod(0o644)


def test_cells_run_on_their_hosts_and_pass_the_gate(harness, write, lab, tmp_path):
    for name in ("sent", "kept"):
        models.variant(tmp_path / f"{name}.gguf", {"general.name": name})
    shutil.copy("kept.gguf", lab.folder / "open")
    Path("rows.jsonl").write_text('{"question": "Say it.", "answer": "READY"}\n')
    new_key(lab.home("one") / "host.pem")
    new_key("own.pem")
    served = ["server={api_key_env: LAB_KEY, held_out: {path: rows.jsonl, expected: 1}}"]
    hosts = {
        "rtx": {"ssh": "one", "labels": ["fast"], "key": "~/host.pem"},
        "mac": {"ssh": "jumped", "models": [str(lab.folder / "open")]},
    }
    write(hosts, {"labels": ["fast"], "model": "sent.gguf", "set": served}, {"name": "mac", "model": "kept.gguf"})

    first = harness("matrix", "lab.yaml", "--ssh", "--key", "own.pem", "--json", env={"LAB_KEY": SECRET}, code=0)
    assert statuses(first) == ["pass", "pass"]
    harness("gate", "lab.yaml", "--trust", "own.pem.pub", code=0)
    assert statuses(harness("gate", "lab.yaml", "--trust", "host.pem.pub", "--json", code=1))[0] == "pass"
    paths = [
        json.loads(Path("logs", cell["record"], "record.json").read_text())["model"]["path"]
        for cell in first.json["cells"]
    ]
    assert [Path(path).relative_to(lab.folder).parts[0] for path in paths] == ["one", "two"]
    assert [each.readlink().name for each in lab.home("two").glob(".cache/*-ssh/blobs/*") if each.is_symlink()] == [
        "kept.gguf"
    ]
    assert SECRET not in (lab.folder / "calls").read_text()
    assert not list(lab.folder.glob("*/.cache/*-ssh/jobs/*"))

    again = harness("matrix", "lab.yaml", "--ssh", env={"LAB_KEY": SECRET}, code=0)
    assert [bool(re.search(r"Sending \d+ files", each.stderr)) for each in (first, again)] == [True, False]


def test_a_host_out_of_reach_leaves_the_others_at_work(harness, write):
    names = ("one", "dead", "stranger", "keyless")
    write({name: {"ssh": name} for name in names}, *({"name": name} for name in names), {"labels": ["metal"]})
    result = harness("matrix", "lab.yaml", "--ssh", "--json", code=4)
    assert statuses(result) == ["pass", *["inconclusive"] * 3, "not run"]
    causes = ("refused", "Host key verification failed", "Permission denied", "no host has the labels metal")
    assert all(cause in cell["reason"] for cause, cell in zip(causes, result.json["cells"][1:], strict=True))

    assert statuses(harness("gate", "lab.yaml", "--json", code=1))[1] == "inconclusive"
    assert statuses(harness("matrix", "lab.yaml", "--ssh", "--failed", "--json", code=4)) == ["inconclusive"] * 3

    found = harness("doctor", "lab.yaml", "--json", code=3).json["hosts"]
    assert (found["one"]["recipes"][0]["can_run"], "refused" in found["dead"]["error"]) == (True, True)


def test_a_real_server_gets_the_files_of_its_command_line(harness, write, cpu_build, canary, lab):
    shutil.copy(canary, "m.gguf")
    model_kinds.adapter(Path("a.gguf"))
    Path("keys").write_text(SECRET)
    line = "server.command=llama-server -t 1 -m m.gguf --lora-scaled a.gguf:0.5 --api-key-file keys"
    write({"one": {"ssh": "one"}}, {"artifact": {"bin_dir": str(cpu_build / "llama-server")}, "set": [line]})
    harness("matrix", "lab.yaml", "--ssh", code=0)
    kept = (path for path in lab.home("one").glob(".cache/*-ssh/blobs/*") if path.stat().st_size < 100)
    assert SECRET.encode() not in [path.read_bytes() for path in kept]


def test_a_failure_comes_back_with_its_record(harness, write):
    write({"one": {"ssh": "one"}}, {"set": ["run.env.STAND_IN_REPLY=no"]})
    assert "the canary said" in harness("matrix", "lab.yaml", "--ssh", "--json", code=1).json["cells"][0]["reason"]
    assert statuses(harness("gate", "lab.yaml", "--json", code=1)) == ["fail"]


@pytest.fixture
def at_work(write, lab, runnable_project, stand_ins, tmp_path):
    """Start a matrix whose one cell stays in CMake until the file `go` exists."""
    started, go = (lab.folder / "open" / f"{tmp_path.name}.{name}" for name in ("started", "go"))
    wait = f'execute_process(COMMAND sh -c "echo $$ >> {started}; until [ -e {go} ]; do sleep 0.1; done")\n'
    runnable_project.commit({"CMakeLists.txt": stand_ins.sources()["CMakeLists.txt"] + wait})
    write({"one": {"ssh": "one"}}, {})

    @contextmanager
    def running():
        with subprocess.Popen([*COMMAND, "matrix", "lab.yaml", "--ssh"], stdout=subprocess.PIPE, text=True) as matrix:
            try:
                yield matrix, int(wait_for(lambda: started.exists() and started.read_text(), 300)), go
            finally:
                matrix.kill()
                go.touch()

    return running


def hang_up(matrix):
    for ssh in wait_for(lambda: [each for each in psutil.Process(matrix.pid).children() if each.name() == "ssh"]):
        ssh.kill()


def test_a_short_drop_is_bridged(at_work):
    with at_work() as (matrix, _, go):
        hang_up(matrix)
        go.touch()
        assert matrix.wait(120) == 0


def test_after_a_long_drop_the_next_run_collects_the_cell(harness, at_work, lab):
    with at_work() as (matrix, waiting, go):
        (lab.folder / "cut").touch()
        hang_up(matrix)
        assert "goes on there" in matrix.communicate(timeout=120)[0]
        assert (matrix.returncode, psutil.pid_exists(waiting)) == (4, True)
        assert statuses(harness("gate", "lab.yaml", "--json", code=1)) == ["inconclusive"]
        go.touch()
        wait_for(lambda: list(lab.home("one").glob(".cache/*-ssh/jobs/*/done")), 120)
    (lab.folder / "cut").unlink()
    harness("matrix", "lab.yaml", "--ssh", code=0)
    assert len(list(Path("logs").glob("*/record.json"))) == 1
    harness("gate", "lab.yaml", code=0)


def test_ctrl_c_ends_the_remote_work(at_work):
    with at_work() as (matrix, waiting, _):
        matrix.send_signal(signal.SIGINT)
        assert matrix.wait(60) == 130
        wait_for(lambda: not psutil.pid_exists(waiting), 10)  # init may be slow to reap it
    (record,) = Path("logs").glob("*/record.json")
    assert json.loads(record.read_text())["exit_code"] == 130
