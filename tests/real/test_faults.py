"""What a nightly machine does to a run."""

import base64
import json
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import load_recipe, verify
from harness.system import process
from tests.support import hub as stand_in
from tests.support import models
from tests.support.command import COMMAND, Harness, need, wait_for
from tests.support.project import git

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("cpu_build", "no_arithmetic")]


def test_eight_runs_at_once_all_pass(harness, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: harness.verify(settings=["server={}", "run.threads=1"], code=0), range(8)))
    assert len(list(tmp_path.glob("logs/*/record.json"))) == 8


def test_paths_with_spaces_quotes_and_other_letters(canary, tmp_path):
    (folder := tmp_path / 'it\'s a "földer" 模型 $HOME').mkdir()
    model, harness = shutil.copy(canary, folder / "mÿ 'model'.gguf"), Harness(folder)
    (folder / "rëcipe one.yaml").write_text("source: default\nbackend: cpu\nserver: {}\n")
    result = harness.verify("rëcipe one.yaml", "--model", model, env={"TMPDIR": str(folder)}, code=0)
    assert result.json["model"]["path"] == str(model)
    harness("audit", harness.folder(result), code=0)


def test_a_build_in_such_a_path(harness, source_tree):
    need("ccache")
    harness.verify("--source", source_tree, env={"LLAMA_HARNESS_CACHE": "it's a cäche (模型) & #1"}, code=0)


@pytest.mark.parametrize(
    ("settings", "moment"),
    [([], "help.log"), ([], "canary.log"), (["server={}"], "server.observed.json")],
)
def test_a_model_that_is_replaced_during_the_run_fails(harness, canary, tmp_path, settings, moment):
    model, other = shutil.copy(canary, tmp_path / "m.gguf"), models.variant(tmp_path / "o.gguf", {"general.name": "x"})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(harness.verify, "--model", model, settings=settings)
        wait_for(lambda: list(tmp_path.glob(f"logs/*/{moment}")), pause=0.001)
        other.replace(model)
    assert (running.result().code, running.result().failure["class"]) == (1, "model-file")
    harness("audit", harness.folder(running.result()), code=0)


def test_a_server_that_prints_without_end_is_a_timeout(cpu_build, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "MAX_OUTPUT_BYTES", 10**6)
    server = shutil.copytree(cpu_build, tmp_path / "bin", symlinks=True) / "llama-server"
    server.write_text(
        f'#!/bin/sh\n[ "$1" = --help ] && exec "{cpu_build}/llama-server" --help\nwhile :; do echo more; done'
    )
    failure = verify(load_recipe(overrides=["server={}"]), bin_dir=server.parent).failure
    assert (failure.class_, failure.summary) == ("timeout", "llama-server printed without end")


def test_a_remembered_hash_is_marked_and_a_matrix_takes_none(harness, canary, tmp_path):
    model = shutil.copy(canary, tmp_path / "m.gguf")
    time.sleep(2.1)
    records = [harness.verify("--model", model, code=0).json for _ in range(2)]
    records.append(harness.verify("--model", model, settings=[f"model.sha256={records[0]['model']['sha256']}"]).json)
    assert [record["model"]["sha256_remembered"] for record in records] == [False, True, False]
    (tmp_path / "m.yaml").write_text("recipes: cpu\nmodels: m.gguf")
    harness("matrix", "m.yaml", "--logs", "night", code=0)
    assert '"sha256_remembered": false' in next(tmp_path.glob("night/*/record.json")).read_text()


PASSWORD, TOKEN, KEY = "planted-password", "hf_plantedToken", "planted-api-key"


class _BehindAPassword(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}":
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="git"')
        return self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def git_over_http(repository):
    git(repository, "update-server-info")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_BehindAPassword, directory=repository)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:{PASSWORD}@127.0.0.1:{server.server_port}/.git"
        server.shutdown()


def test_secrets_are_in_no_record_log_report_or_attestation(harness, project, canary, cpu_build, tmp_path, monkeypatch):
    with git_over_http(project.path) as url, stand_in.serving() as hub:
        hub.token, _ = TOKEN, hub.push({"m.gguf": canary.read_bytes()})
        env = {"HF_TOKEN": TOKEN, "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "no_proxy": "127.0.0.1"}
        for name, value in (env | {"GIT_ALLOW_PROTOCOL": "http", "LLAMA_HARNESS_CACHE": "cache"}).items():
            monkeypatch.setenv(name, value)
        served = ["--model", f"hf:{stand_in.REPOSITORY}", "--source", url, f"--set=server.args=[--api-key, {KEY}]"]
        served += ["--bin-dir", cpu_build]
        results = [
            harness("build", "cpu", "--pin", project.head, "--source", url, "--export", "p.tar.gz", code=0),
            harness("build", "cpu", "--pin", project.head, "--source", url, "--json", code=0),
            harness("build", "cpu", "--pin", "a" * 40, "--source", url, code=1),
            harness("build", "cpu", "--pin", "a" * 40, "--source", f"{url}/none", code=1),
            harness("pin", "master", "--source", url, "--output", "logs/pin.yaml", code=0),
            harness.verify(*served, code=0),
        ]
        with subprocess.Popen([*COMMAND, "verify", *served, "--logs", "logs/cut"]) as cut:
            wait_for(lambda: list(tmp_path.glob("logs/cut/*/requests.jsonl")), pause=0.001)
            cut.kill()
    subprocess.run([need("openssl"), "genpkey", "-algorithm", "ed25519", "-out", "key.pem"], check=True)
    harness("attest", *(harness.folder(results[index]) for index in (1, -1)), "--key", "key.pem", code=0)
    for suffix in ("html", "md", "xml", "txt"):
        results.append(harness("report", "--output", f"logs/report.{suffix}", "--json", code=0))
    shutil.unpack_archive("p.tar.gz", "logs/pack")
    kept = {
        path: path.read_bytes() for top in ("logs", "cache") for path in (tmp_path / top).rglob("*") if path.is_file()
    }
    for path in tmp_path.glob("logs/*/attestation.intoto.jsonl"):
        kept[path] += b"".join(base64.b64decode(json.loads(line)["payload"]) for line in kept[path].splitlines())
    assert [path for path, content in kept.items() if b"planted" in content] == []
    assert [result for result in results if "planted" in result.stdout + result.stderr] == []
