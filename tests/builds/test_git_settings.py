"""The user's git settings change nothing that is built or pinned, and still apply to reaching a place."""

import base64
import functools
import http.server
import os
import threading
from pathlib import Path

import pytest

from harness import HarnessError
from harness.builds import cleanup, tree_changes
from harness.builds.history import history_between
from harness.commands.pin import resolve
from harness.system.progress import SILENT
from tests.builds.test_source import fetch
from tests.support.project import CMAKE, FILES, git

SETTINGS = {
    "core.abbrev": "20",
    "core.autocrlf": "true",
    "core.fsyncObjectFiles": "true",  # deprecated, so every command prints a warning
    "core.ignoreStat": "true",
    "core.sparseCheckout": "true",
    "core.symlinks": "false",
    "core.useReplaceRefs": "true",
    "color.ui": "always",
    "filter.upper.smudge": "tr a-z A-Z",
    "i18n.logOutputEncoding": "UTF-16",
    "protocol.version": "0",
    "safe.bareRepository": "explicit",
    "transfer.hideRefs": "refs/tags",
}


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Return a function that applies settings at one of git's levels, under a temporary home."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GIT_CONFIG_SYSTEM", str(home / "system"))

    def apply(settings, level=".gitconfig"):
        for index, (name, value) in enumerate(settings.items()):
            if level == "variables":
                monkeypatch.setenv(f"GIT_CONFIG_KEY_{index}", name)
                monkeypatch.setenv(f"GIT_CONFIG_VALUE_{index}", value)
                monkeypatch.setenv("GIT_CONFIG_COUNT", str(index + 1))
            else:
                git(home, "config", "--file", level, name, value)

    return apply


@pytest.mark.parametrize("level", [".gitconfig", "system", "variables"])
def test_settings_change_no_pin_checkout_or_history(project, tmp_path, monkeypatch, configure, level):
    first = project.head
    (project.path / "link.c").symlink_to("main.c")
    second = project.commit({".gitattributes": "*.c filter=upper\n*.txt eol=crlf\n", 'caf\u00e9 "x"': ""})
    project.git("tag", "v1")
    project.git("replace", second, first)
    (hook := tmp_path / "post-checkout").write_text("#!/bin/sh\necho edited > main.c\n")
    hook.chmod(0o755)
    configure({**SETTINGS, "core.hooksPath": str(tmp_path)}, level)
    variables = {"GIT_TRACE": "/dev/stdout", "GIT_DEFAULT_HASH": "sha256", "GIT_DIR": str(project.path / ".git")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert [resolve(ref, str(project.path), SILENT).commit for ref in ("v1", second[:9])] == [second, second]
    tree = fetch(second, project.path)
    assert {name: (tree / name).read_bytes().decode() for name in FILES} == FILES
    assert (tree / "link.c").is_symlink()
    history = history_between(str(project.path), first, "v1", SILENT)
    assert history.subjects == {first: "Change files", second: "Change files"}


def test_settings_do_not_reach_the_git_that_the_build_runs(harness, project, configure, tmp_path):
    asks = f'execute_process(COMMAND git rev-parse --short HEAD OUTPUT_FILE "{tmp_path}/said" WORKING_DIRECTORY '
    project.commit({"CMakeLists.txt": CMAKE + asks + "${CMAKE_SOURCE_DIR})\n"})
    configure(SETTINGS)
    harness("build", "cpu", *project.flags, code=0)
    assert (tmp_path / "said").read_text() == f"{project.head[:7]}\n"


def hide_with_a_filter(tree):
    git(tree, "config", "filter.undo.clean", "git show HEAD:%f")
    (tree / ".git/info/attributes").write_text("main.c filter=undo\n")


def hide_with_a_replace_ref(tree):
    git(tree, "config", "core.useReplaceRefs", "true")
    git(tree, "add", "main.c")
    git(tree, "replace", "HEAD^{tree}", git(tree, "write-tree"))


@pytest.mark.parametrize(
    "hide",
    [
        lambda tree: git(tree, "update-index", "--assume-unchanged", "main.c"),
        lambda tree: git(tree, "update-index", "--skip-worktree", "main.c"),
        lambda tree: git(tree, "config", "core.worktree", str(tree.parents[2] / "upstream")),
        lambda tree: git(tree, "add", "main.c"),
        hide_with_a_filter,
        hide_with_a_replace_ref,
    ],
)
def test_an_edit_that_git_hides_is_found_and_kept(project, hide):
    file = (tree := fetch(project.head, project.path)) / "main.c"
    file.write_text("edited")
    hide(tree)
    with pytest.raises(HarnessError, match=r"not clean: main\.c"):
        fetch(project.head, project.path)
    (entry,) = cleanup.entries(str)
    (kept,) = cleanup.remove(entry, set).set_aside
    assert Path(kept).read_text() == "edited"


def test_a_clean_tree_is_read_once_and_an_edit_with_the_old_size_and_date_shows(project, monkeypatch):
    monkeypatch.setattr(tree_changes, "_TICK_NANOSECONDS", 0)
    file = (tree := fetch(project.head, project.path)) / "main.c"
    with monkeypatch.context() as patch:
        patch.delattr(tree_changes, "_matches")
        assert tree_changes.changed_files(tree, project.head) == []
    before = file.stat()
    file.write_text(file.read_text().swapcase())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tree_changes.changed_files(tree, project.head) == ["main.c"]


class ProxyWithLogin(http.server.SimpleHTTPRequestHandler):
    """Answers for any host from a folder, and only to one login."""

    def do_GET(self):
        if self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter2').decode()}":
            self.path = "/" + self.path.split("/", 3)[3]
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        return self.end_headers()


def test_credentials_proxies_and_url_rewrites_still_apply(project, monkeypatch, configure):
    project.git("update-server-info")
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "http")
    monkeypatch.setenv("GIT_TOKEN", "hunter2")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    handler = functools.partial(ProxyWithLogin, directory=project.path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        configure(
            {
                "url.http://mirror.invalid/.git.insteadOf": "https://upstream.invalid/llama.cpp",
                "http.proxy": f"http://127.0.0.1:{proxy.server_port}",
                "credential.helper": "!f() { echo username=me; echo password=$GIT_TOKEN; }; f",
            }
        )
        try:
            assert (fetch(project.head, "https://upstream.invalid/llama.cpp") / "main.c").exists()
        finally:
            proxy.shutdown()
