"""Sockets and files of the test's own process."""

import os
import socket
import subprocess
import sys
import time

import pytest

from harness.observers import listener
from harness.observers.listener import Binding, Listener, find_bindings, find_listener, find_writers

SECOND_LISTENER = """
import socket, sys
with socket.create_server(("127.0.0.1", int(sys.argv[1])), reuse_port=True):
    print(flush=True)
    sys.stdin.read()
"""


def test_each_process_on_a_shared_port_is_found():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as first:
        port = first.getsockname()[1]
        assert find_bindings("127.0.0.1", port) == [Binding(os.getpid(), "127.0.0.1", port)]
        argv = [sys.executable, "-c", SECOND_LISTENER, str(port)]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
            second.stdout.readline()
            assert {each.pid for each in find_bindings("127.0.0.1", port)} == {os.getpid(), second.pid}
            assert find_listener("127.0.0.1", port) is None


@pytest.mark.parametrize(
    ("host", "bound", "chosen"),
    [
        ("127.0.0.1", ["::", "0.0.0.0", "127.0.0.1"], ["127.0.0.1"]),
        ("0.0.0.0", ["0.0.0.0", "127.0.0.1"], ["127.0.0.1"]),
        ("127.0.0.1", ["::", "0.0.0.0", "127.0.0.2"], ["0.0.0.0"]),
        ("127.0.0.1", ["::", "::1"], ["::"]),
        ("::1", ["0.0.0.0"], []),
    ],
)
def test_an_exact_address_comes_before_a_wildcard(monkeypatch, host, bound, chosen):
    sockets = [Binding(pid, address, 9931) for pid, address in enumerate(bound)]
    monkeypatch.setattr(listener, "_listening_sockets", lambda: sockets)
    assert [each.address for each in find_bindings(host, 9931)] == chosen


@pytest.mark.parametrize(("is_llama", "count"), [(True, 2), (False, 1)], ids=["servers", "proxies"])
def test_a_name_with_two_addresses(monkeypatch, is_llama, count):
    sockets = [Binding(1, "127.0.0.1", 9931), Binding(2, "::1", 9931)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", each[1:]) for each in sockets])
    monkeypatch.setattr(listener, "_listening_sockets", lambda: sockets)
    monkeypatch.setattr(listener, "_is_llama", lambda _: is_llama)
    assert len(find_bindings("localhost", 9931)) == count


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports how a file was opened")
@pytest.mark.parametrize(("mode", "appends"), [("a", [True]), ("w", [False]), ("r", [])])
def test_how_a_log_is_written(tmp_path, mode, appends):
    log, link = tmp_path / "server.log", tmp_path / "link"
    log.touch()
    link.symlink_to(log)
    with log.open(mode):
        assert [each.appends for each in find_writers(link)] == appends


@pytest.mark.parametrize(
    ("linked_after", "mapped", "is_in_doubt"),
    [
        (0.02, "old.gguf", True),  # a small model is loaded within 20 ms
        (0.0, "old.gguf", True),
        (-0.004, "old.gguf", True),  # a file's time can be one tick of the kernel behind
        (0.02, None, True),
        (0.005, None, False),
        (0.02, "new.gguf", False),
        (-0.02, "old.gguf", False),
    ],
)
def test_a_link_that_was_made_just_as_the_server_started(tmp_path, linked_after, mapped, is_in_doubt):
    new, link = tmp_path.resolve() / "new.gguf", tmp_path / "model.gguf"
    new.touch()
    time.sleep(0.05)  # so that only the link is new
    link.symlink_to(new)
    names = frozenset([str(new.with_name(mapped))] if mapped else [])
    server = Listener(1, "127.0.0.1", 9931, link.lstat().st_ctime - linked_after, tmp_path, names)
    assert server.may_have_another(link) == is_in_doubt


@pytest.mark.parametrize(
    ("before", "after", "mapped", "is_in_doubt"),
    [
        ("ln -s a/w.gguf latest; mkdir live; ln -s ../latest live/m.gguf", "ln -sfn b/w.gguf latest", "a", True),
        ("ln -s a current; mkdir live; ln -s ../current/w.gguf live/m.gguf", "ln -sfn b current", "a", True),
        ("mkdir live n; ln -s ../a/w.gguf live/m.gguf; ln -s ../b/w.gguf n/m.gguf", "mv live o; mv n live", "a", True),
        ("mkdir live; ln -s ../a/w.gguf live/m.gguf", "ln -sfn ../b/w.gguf live/m.gguf", "ab", True),
        ("mkdir live next; touch live/m.gguf next/m.gguf", "mv live old; mv next live", "", True),
        ("mkdir live; ln -s ../a/w.gguf live/m.gguf", "ln -sfn ../a/w.gguf live/m.gguf", "a", False),
        ("mkdir live; ln -s ../a/w.gguf live/m.gguf", "touch log live/log a/log", "", False),
        ("mkdir live; ln -s ../a/w.gguf live/m.gguf", "touch log live/log a/log", "ab", False),
    ],
    ids=["link to a link", "linked folder", "folder of links", "draft", "no mmap", "same", "new files", "with a draft"],
)
def test_a_path_that_leads_elsewhere_since_the_server_started(tmp_path, before, after, mapped, is_in_doubt):
    subprocess.run(["sh", "-ec", f"mkdir a b; touch a/w.gguf b/w.gguf; {before}"], cwd=tmp_path, check=True)
    time.sleep(0.05)
    names = frozenset(str(tmp_path.resolve() / folder / "w.gguf") for folder in mapped)
    server = Listener(1, "127.0.0.1", 9931, time.time(), tmp_path, names)
    assert not server.may_have_another(tmp_path / "live/m.gguf")
    time.sleep(0.05)
    subprocess.run(["sh", "-ec", after], cwd=tmp_path, check=True)
    assert server.may_have_another(tmp_path / "live/m.gguf") == is_in_doubt
