"""Start the command as a fork of a process that has imported the harness. Imports are most of a short run.

Each run still is a process of its own, with its own streams, folder and environment. What a fork cannot imitate gets
a cold start: see `_fixed_at_start`. Real tests always get one.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

_READ_AT_START = ("LD_", "PYTHON", "LANG", "LC_", "TZ", "MALLOC_", "GLIBC_")
_LIBRARIES = ("gguf", "httpx", "httpcore", "elftools.elf.elffile", "scikit_build_core.file_api.reply", "pynvml")
_LOG = Path(__file__).parents[1] / "fixtures/logs/lavapipe-ffn-on-cpu.log"
_SCRIPTS = re.compile(r"\.scripts\.|\.(guardian|agent|launcher)$")  # run by another Python


def _fixed_at_start(env):
    """What the loader and Python read once, and what a child inherits from a test that has changed it."""
    os.umask(mask := os.umask(0o077))
    limits = [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")]
    ignored = [number for number in signal.valid_signals() if signal.getsignal(number) is signal.SIG_IGN]
    variables = {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}
    return variables, limits, ignored, mask, os.sched_getaffinity(0), os.geteuid()


class WarmStarts:
    """Only for Linux: macOS's libraries do not survive a fork."""

    def __init__(self):
        self._env, self._state, self._server = dict(os.environ), _fixed_at_start(os.environ), None
        self._requests, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def can_run(self, env):
        return _fixed_at_start(env) == self._state

    def run(self, args, cwd, env, stdin):
        """Like `subprocess.run`, with the output captured."""
        self._server = self._server or subprocess.Popen([sys.executable, __file__], stdin=self._theirs, env=self._env)
        self._theirs.close()
        (its_input, to_input), (from_output, its_output), (from_errors, its_errors) = (os.pipe() for _ in range(3))
        replies, its_replies = socket.socketpair(type=socket.SOCK_SEQPACKET)
        its = [its_input, its_output, its_errors, its_replies.detach()]
        socket.send_fds(self._requests, [json.dumps([args, str(cwd), env]).encode()], its)
        for descriptor in its:
            os.close(descriptor)
        with replies, ThreadPoolExecutor(3) as threads:
            threads.submit(_write, to_input, stdin)
            output, errors = threads.submit(_read, from_output), threads.submit(_read, from_errors)
            pid = int(replies.recv(16))
            try:
                status = int(replies.recv(16))
            except BaseException:  # as at a test's time limit
                os.kill(pid, signal.SIGKILL)
                raise
        return subprocess.CompletedProcess(args, status, output.result(), errors.result())

    def close(self):
        self._requests.close()
        self._theirs.close()
        if self._server:
            self._server.wait()


def _read(descriptor):
    with os.fdopen(descriptor, "rb") as stream:
        return stream.read()


def _write(descriptor, data):
    with suppress(BrokenPipeError), os.fdopen(descriptor, "wb") as stream:
        stream.write(data)


def _import_all():
    import harness
    from harness.parsers.lines import Log
    from harness.parsers.llama_log import read_facts
    from harness.schema.base import Frozen

    names = (each.name for each in pkgutil.walk_packages([str(Path(harness.__file__).parent)], "harness."))
    for name in (*_LIBRARIES, *(each for each in names if each.count(".") > 1)):
        if not _SCRIPTS.search(name):
            importlib.import_module(name)
    _build_models(Frozen)
    read_facts(Log(_LOG.name, [_LOG.read_text()]))  # RE2 builds its automaton during the first search
    gc.freeze()


def _build_models(base):
    for model in base.__subclasses__():
        model.model_rebuild()
        _build_models(model)


def _run_command():
    """Exit without taking the modules apart, which in a fork copies every page of them."""
    try:
        importlib.import_module("harness.__main__")
    except SystemExit as ending:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(ending.code or 0)


def _serve():
    """Fork twice for each request: the child reports the status of the grandchild, in which alone this returns."""
    requests = socket.socket(fileno=os.dup(0))
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 4)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                continue
        if not message:
            sys.exit()
        if os.fork() == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)
    requests.close()
    *streams, replies = descriptors
    if pid := os.fork():
        for descriptor in streams:
            os.close(descriptor)
        os.write(replies, b"%d" % pid)
        with suppress(OSError):
            os.write(replies, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    for descriptor in descriptors:
        os.close(descriptor)
    return json.loads(message)


if __name__ == "__main__":
    del sys.path[0]  # this folder's modules would hide others
    _import_all()
    sys.argv[1:], folder, variables = _serve()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    _run_command()
