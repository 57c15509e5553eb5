"""Run the user's own program as if the harness were not there: same terminal, descriptors and process group."""

import ctypes
import os
import signal
import sys
import termios
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

import psutil

from harness.errors import UsageError
from harness.system import interrupts, process
from harness.system.process_tree import SHARED_DAEMONS

_STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_PASSED_ON = (*_STOPS, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_CHILD_SUBREAPER = 36
_STOP_SECONDS = 60
"""A program that ends later than this after a signal did not end because of it."""


class _GroupListener:
    """A shell in our process group that ends at any signal. It tells Ctrl-C, which the program gets by itself, from
    `kill PID`, which it does not. llama-server skips its cleanup at a second signal."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        names = " ".join(number.name.removeprefix("SIG") for number in _PASSED_ON)
        argv = ["/bin/sh", "-c", f"trap exit {names}; read line"]
        self.shell = Popen(argv, env={}, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL)

    def was_signalled(self) -> bool:
        with suppress(TimeoutExpired):
            self.shell.wait(0.2)
            self.close()
            self._start()
            return True
        return False

    def close(self) -> None:
        self.shell.communicate()


class Program:
    """The program, and what it has started."""

    def __init__(self, child: Popen[bytes], signals: list[int], ignored: list[int], own: set[psutil.Process]) -> None:
        """`own` are the children that the harness had before this one."""
        self.child, self._signals, self._ignored, self._own_children = child, signals, ignored, own
        self.group = _GroupListener()
        self._last_stop = float("-inf")
        self._owed_to_the_rest: int | None = None
        self._was_stopped = False
        self._stops: set[int] = set()
        self.orphans: dict[int, int] = {}
        """The exit status of each process that ended after its parent."""
        self.rest: set[psutil.Process] = set()
        """The processes that still run although the program has ended."""

    @property
    def was_stopped(self) -> bool:
        """Whether the program ended because of a signal that the harness got."""
        return self._was_stopped or any(self.child.returncode in (-each, 128 + each) for each in self._stops)

    def is_orphan(self, pid: int) -> bool:
        with suppress(psutil.Error):
            return pid != self.child.pid and psutil.Process(pid).ppid() == os.getpid()
        return False

    def note_new_work(self) -> None:
        """A program that goes on after a signal did not take it for the end."""
        self._last_stop = float("-inf")

    def is_running(self) -> bool:
        """Pass on the signals that have come, and return whether the program or any of its descendants runs."""
        had_ended = self.child.returncode is not None
        has_ended = self.child.poll() is not None
        self._pass_on_signals(has_ended)
        if not has_ended:
            return True
        if not had_ended:
            self._was_stopped = time.monotonic() - self._last_stop < _STOP_SECONDS
        self.rest = process.members_of(self.child.pid) | self._adopted()
        # A shell that is told to end leaves its children running.
        for member in self.rest if self._owed_to_the_rest else ():
            with suppress(psutil.Error):
                member.send_signal(self._owed_to_the_rest or 0)
        self._owed_to_the_rest = None
        return bool(self.rest)

    def _pass_on_signals(self, has_ended: bool) -> None:
        if not self._signals:
            return
        reached_the_group = self.group.was_signalled()
        numbers = dict.fromkeys(self._signals.pop(0) for _ in range(len(self._signals)))
        for number in numbers:
            if number in _STOPS:
                self._stops.add(number)
                # To a program that handles it, a hangup means "reload".
                if number not in (*self._ignored, signal.SIGHUP):
                    self._last_stop = time.monotonic()
                # A daemon is in no group of ours, and a shell's background job ignores Ctrl-C.
                self._owed_to_the_rest = number if not reached_the_group else signal.SIGTERM if has_ended else None
            if not (reached_the_group or has_ended):
                self.child.send_signal(number)

    def descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.child.returncode is None:
                leader = psutil.Process(self.child.pid)
                return [leader, *leader.children(recursive=True), *self._adopted()]
        return list(self.rest)

    def _adopted(self) -> set[psutil.Process]:
        """Return the orphans that Linux has made our children, with their descendants. Reap those that have ended."""
        found: set[psutil.Process] = set()
        for child in set(psutil.Process().children()) - self._own_children:
            with suppress(psutil.Error, ChildProcessError):
                if child.pid in (self.child.pid, self.group.shell.pid):
                    continue
                if (ended := os.waitpid(child.pid, os.WNOHANG))[0]:
                    self.orphans[child.pid] = os.waitstatus_to_exitcode(ended[1])
                elif child.name() not in SHARED_DAEMONS:
                    found |= {child, *child.children(recursive=True)}
        return found

    def kill(self) -> None:
        """Kill all of them at once. A parent must not see its child die and start another."""
        for member in self.descendants():
            with suppress(psutil.Error):
                member.kill()
        process.end_tree(self.child.pid)
        self.child.wait()


@contextmanager
def start(argv: Sequence[str], env: Mapping[str, str], stdout_to_stderr: bool) -> Iterator[Program]:
    """Start the program. Inside the block, signals do not interrupt the harness: `is_running` passes them on."""
    signals: list[int] = []
    with ExitStack() as stack:

        def catch(numbers: Sequence[int]) -> None:
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, lambda caught, _: signals.append(caught)))

        # The program inherits what is ignored, as under nohup. It may still set a handler of its own.
        ignored: list[int] = [number for number in _PASSED_ON if signal.getsignal(number) is signal.SIG_IGN]
        catch([number for number in _PASSED_ON if number not in ignored])
        terminal = _terminal_settings()
        interrupts.start_guardian()
        own_children = {*psutil.Process().children()}
        _adopt_orphans(True)
        stack.callback(_adopt_orphans, False)
        try:
            child = process.in_foreground(argv, env, stdout_to_stderr)
        except OSError as error:
            hint = "A script needs a first line such as #!/bin/sh, which names a program that exists."
            raise UsageError(f"{argv[0]} cannot be started: {error.strerror}", hint) from error
        stack.callback(process.release, child.pid)
        catch(ignored)
        program = Program(child, signals, ignored, own_children)
        stack.callback(program.group.close)
        try:
            yield program
        finally:
            program.kill()
            # llama-cli reads single keys, and a kill leaves the terminal that way.
            if terminal and child.returncode == -signal.SIGKILL and _terminal_settings() != terminal:
                with suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSANOW, terminal)


def is_alive(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _adopt_orphans(is_on: bool) -> None:
    """Otherwise a daemon that clears its environment could not be told from any other process."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(is_on))


def _terminal_settings() -> "termios._AttrReturn | None":
    with suppress(termios.error):
        return termios.tcgetattr(0)
    return None
