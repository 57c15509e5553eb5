import hashlib
import http.server
import socket
import tarfile
import threading
import time
from pathlib import Path

import pytest
import yaml

from harness import HarnessError, load_recipe
from harness.builds import git as git_module
from harness.builds.source import ensure_source, origin_of
from harness.schema.recipe import Pin
from harness.system.progress import SILENT
from tests.support.project import git


def fetch(commit, *places, tag=None):
    places = [place if isinstance(place, dict) else str(place) for place in places]
    return ensure_source(Pin.model_validate({"commit": commit, "tag": tag, "from": places}), SILENT)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_a_clone_is_only_read_and_only_its_commit_is_taken(project):
    wanted = project.head
    project.commit({"llama.c": "later"})
    (project.path / "main.c").write_text("uncommitted")
    before = snapshot(project.path)
    tree = fetch(wanted, project.path)
    assert git(tree, "rev-parse", "HEAD") == wanted
    assert "answer" in (tree / "main.c").read_text()
    assert snapshot(project.path) == before


@pytest.mark.parametrize("shallow", [False, True])
def test_a_bundle(project, tmp_path, shallow):
    project.commit({"a": "b"})
    git(tmp_path, "clone", *(["--depth=1"] if shallow else []), project.path.as_uri(), "clone")
    git(tmp_path / "clone", "bundle", "create", "../llama.bundle", "master")
    assert (fetch(project.head, tmp_path / "llama.bundle") / "a").read_text() == "b"


@pytest.fixture
def sdist(project, tmp_path, monkeypatch):
    """A folder that pip takes for its index, with a package laid out like llama-cpp-python's."""
    package = tmp_path / "package"
    package.mkdir()
    (package / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "scikit_build_core.build"\n'
        '[project]\nname = "small-bindings"\nversion = "1.0"\n[tool.scikit-build]\nwheel.cmake = false\n'
    )
    archive = tmp_path / "index/small_bindings-1.0.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(package, "small_bindings-1.0")
        tar.add(project.path / ".git", "small_bindings-1.0/.git/modules/vendor/llama.cpp")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(archive.parent))
    return archive


def test_an_sdist_through_pip_must_have_its_hash(project, sdist):
    place = {"sdist": "small-bindings==1.0", "sha256": "0" * 64}
    with pytest.raises(HarnessError, match="HASHES"):
        fetch(project.head, place)
    tree = fetch(project.head, place | {"sha256": hashlib.sha256(sdist.read_bytes()).hexdigest()})
    assert origin_of(tree) == "sdist small-bindings==1.0"


def test_an_sdist_on_disk(project, sdist):
    assert (fetch(project.head, sdist) / "CMakeLists.txt").exists()


def test_a_silent_server_gives_way(project, monkeypatch):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file:git")
    monkeypatch.setattr(git_module, "PROBE_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        started = time.monotonic()
        tree = fetch(project.head, f"git://127.0.0.1:{silent.getsockname()[1]}/x", "/nowhere", project.path.as_uri())
    assert time.monotonic() - started < 8
    assert origin_of(tree) == project.path.as_uri()


class AsksForLogin(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        self.end_headers()


def test_no_prompt_for_credentials_and_no_password_kept(harness, tmp_path):
    askpass = tmp_path / "askpass"
    askpass.write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\n")
    askpass.chmod(0o755)
    env = {"GIT_ALLOW_PROTOCOL": "http", "GIT_ASKPASS": str(askpass), "no_proxy": "127.0.0.1"}
    with http.server.HTTPServer(("127.0.0.1", 0), AsksForLogin) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [f"http://{login}127.0.0.1:{server.server_port}/x.git" for login in ("", "me:hunter2@")]
        results = [harness("build", "cpu", "--source", url, "--json", env=env, code=1) for url in urls]
        server.shutdown()
    assert not (tmp_path / "asked").exists()
    written = [path.read_text() for path in harness.folder(results[1]).iterdir()]
    assert "hunter2" not in "".join([*written, results[1].stdout, results[1].stderr])


def test_an_unknown_commit(harness, project):
    result = harness.verify("--pin", "1" * 40, "--source", project.path, code=1)
    assert result.failure["class"] == "source"
    assert "does not hold the commit" in result.failure["summary"]


@pytest.mark.parametrize("name", ["main.c", "new.c"])
def test_a_tree_that_is_not_clean(project, name):
    (fetch(project.head, project.path) / name).write_text("changed")
    with pytest.raises(HarnessError, match=f"not clean: {name}"):
        fetch(project.head, project.path)


def test_pin_resolves_tags_branches_and_commits(harness, project):
    first = project.head
    project.git("tag", "--annotate", "--message=x", "v1")
    second = project.commit({"a": "b"})
    for ref, commit in (("v1", first), ("master", second), (first, first), (first[:9], first)):
        pinned = harness("pin", ref, "--source", project.path, "--json", code=0).json
        assert pinned["commit"] == yaml.safe_load(Path(pinned["path"]).read_text())["commit"] == commit
    assert load_recipe("cpu", pin="v1").source.tag == "v1"
    assert "no tag or branch" in harness("pin", "v2", "--source", project.path, code=1).stderr


def test_a_tag_that_has_moved_is_an_error(harness, project):
    project.git("tag", "v1")
    harness("pin", "v1", "--source", project.path, code=0)
    pinned = Path("recipes/pins/v1.yaml").read_text()
    project.commit({"a": "b"})
    project.git("tag", "--force", "v1")
    assert "has moved" in harness("pin", "v1", "--source", project.path, code=1).stderr
    assert Path("recipes/pins/v1.yaml").read_text() == pinned
    assert "has moved" in harness("build", "cpu", "--pin", "v1", "--json", code=1).failure["summary"]


def test_a_server_with_many_refs_is_asked_for_one(harness, project, tmp_path, monkeypatch):
    project.git("tag", "--annotate", "--message=x", "v1")
    project.git("config", "uploadpack.allowFilter", "true")
    kinds = ("heads", "pull", "tags")
    refs = "".join(f"{project.head} refs/{kind}/other-{n:05}\n" for kind in kinds for n in range(3000))
    (project.path / ".git/packed-refs").write_text(refs)
    # Stands for ssh: it runs the server's command here, and keeps a copy of all that the server sends.
    (ssh := tmp_path / "ssh").write_text(f'#!/bin/sh\nfor last; do :; done\nsh -c "$last" | tee -a {tmp_path}/sent\n')
    ssh.chmod(0o755)
    env, place = {"GIT_ALLOW_PROTOCOL": "ssh", "GIT_SSH_COMMAND": str(ssh)}, f"server:{project.path}"
    for ref in ("v1", "master"):
        assert harness("pin", ref, "--source", place, "--json", env=env, code=0).json["commit"] == project.head
    assert "no tag or branch" in harness("pin", "v2", "--source", place, env=env, code=1).stderr
    assert harness("build", "cpu", "--pin", "v1", "--json", env=env, code=0).json["source"]["tag"] == "v1"
    assert b"other-" not in (tmp_path / "sent").read_bytes()
