"""The life of each llama-server in a foreign log: its start, its load, its requests and its end.

Several servers may have written to one file, in turn or at the same time, and no line says which of them wrote it.
"""

import re
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from harness.parsers.lines import Formats, Line, Log, Match, any_of, scan
from harness.parsers.log_facts import Address, EarlierLoads, ServerFacts, Timing

TIMING_CLUE = "eval time"
TIMING = (
    r"(?:slot print_timing: [^=]{0,40}\||\w+:|(?<!\S)) *(prompt )?eval time = +"
    r"(\d{1,12}[.,]\d+) ms / +(\d{1,9}) (?:tokens|runs)"
)

_INPUT_CLUE = "stop processing"
_INPUT = r"slot +release: [^=]{0,40}\| stop processing: n_(?:tokens|past) = (\d{1,9})"

KEPT_TIMINGS = 10_000
"""How many of the latest timing lines are kept. A request has up to three."""
_MAX_ADDRESSES = 64

FORMATS = Formats()
_on = FORMATS.on

_End = Literal["none", "unclear", "shutdown"]
"""What the log shows of an earlier server's end."""


def parse_timing(match: Match) -> Timing:
    """Return the figures of a line that matched `TIMING`."""
    return Timing("prompt" if match[1] else "eval", float(match[2].replace(",", ".")), int(match[3]))


def read_timings(log: Log) -> Iterator[Timing]:
    """Yield the figures of each timing line in a foreign log, or in a part of one."""
    for line in scan(log, any_of([TIMING_CLUE, _INPUT_CLUE])):
        if match := re.search(TIMING, line.text):
            yield parse_timing(match)
        elif match := re.search(_INPUT, line.text):
            yield Timing("input", 0, int(match[1]))


@dataclass
class _Server:
    """What has been read about the latest process that loaded a model or answered a request."""

    first_line: Line | None = None
    has_logged_start: bool = False
    has_announced_load: bool = False
    ready: Line | None = None
    addresses: list[Address] = field(default_factory=list)
    sleep: Literal["awake", "asleep", "waking", "reloading"] = "awake"
    shutdown: Line | None = None
    other_server: Line | None = None
    other_is_starting: bool = False
    timings: deque[Timing] = field(default_factory=lambda: deque(maxlen=KEPT_TIMINGS))


class ServerReader:
    """Follows the servers of one log. `describe_load` returns a value that is equal for loads that are alike."""

    def __init__(self, describe_load: Callable[[], Hashable]) -> None:
        self._describe_load = describe_load
        self._server = _Server()
        self._earlier: dict[_End, dict[Hashable, Line]] = {"none": {}, "unclear": {}, "shutdown": {}}

    @property
    def load_is_closed(self) -> bool:
        """Whether the server has finished loading, so that lines about a load can only be text that it repeats."""
        return self._server.ready is not None and self._server.sleep != "reloading"

    @property
    def is_down(self) -> bool:
        """Whether the server is starting or has shut down, so that it is expected to refuse requests."""
        server = self._server
        return bool(server.shutdown or server.other_is_starting or (server.has_announced_load and not server.ready))

    @_on("verbosity = |build: ", r"\w: verbosity = \d+ \(adjust|\bbuild: \d+ \(\w+\) with ")
    def process_start(self, match: Match, line: Line) -> None:
        if self._server.first_line:
            self._server.other_is_starting = True
            self._note_other_server(line)

    def note_load_start(self, line: Line, is_announcement: bool, has_crashed: bool) -> None:
        """Note a line that begins a load. A server announces its load once, and may then read the file many times."""
        server = self._server
        is_alone = not (server.shutdown or server.other_is_starting)
        if is_alone and server.sleep == "waking":
            if self._others_may_run():
                self._remember("unclear")
            server.sleep = "reloading"
            server.timings.clear()
            return
        is_repeated = is_announcement and server.has_announced_load
        if not is_alone or self.load_is_closed or is_repeated or server.timings:
            self._remember(self._end(has_crashed))
            server = self._server = _Server(has_logged_start=server.other_is_starting)
        server.first_line = server.first_line or line
        server.has_announced_load |= is_announcement

    @_on("n_slots = ", r"srv +\w+: initializing(?: slots)?, n_slots = ")
    def slots(self, match: Match, line: Line) -> None:
        """Note that the slots are set up. That ends a reload, which logs no `model loaded`."""
        if self._server.sleep == "reloading":
            self._server.sleep = "awake"

    def note_loaded(self, line: Line) -> None:
        server = self._server
        if server.ready:
            self._note_other_server(line)
        server.first_line, server.ready = server.first_line or line, server.ready or line

    @_on("Uvicorn running", r"Uvicorn running on https?://\[?([^\s\]]*)\]?:(\d{1,5})\b")
    @_on("listening on", r"listening on https?://\[?([^\s\]]*)\]?:(\d{1,5})\b")
    def listening(self, match: Match, line: Line) -> None:
        """Note an address. A server logs one line for each of its hosts, all with the same port."""
        server, address = self._server, Address(match[1], int(match[2]), line)
        if server.first_line is None:
            return  # a router, which listens without a model
        server.ready = server.ready or line
        is_other = any(each.port != address.port or each.host == address.host for each in server.addresses)
        if is_other or len(server.addresses) == _MAX_ADDRESSES:
            self._note_other_server(line)
        else:
            server.addresses.append(address)

    def note_timing(self, timing: Timing, line: Line) -> None:
        self._server.first_line = self._server.first_line or line
        self._server.timings.append(timing)

    @_on(_INPUT_CLUE, _INPUT)
    def finished_input(self, match: Match, line: Line) -> None:
        self.note_timing(Timing("input", 0, int(match[1])), line)

    @_on("sleeping state", r"srv +\w+: server is (entering|exiting) sleeping state")
    def sleep(self, match: Match, line: Line) -> None:
        server = self._server
        if match[1] == "entering" and self.load_is_closed:
            server.sleep = "asleep"
        elif match[1] == "exiting" and server.sleep == "asleep":
            server.sleep = "waking"

    @_on("Finished server process", r"INFO: +Finished server process")
    @_on("cleaning up before", r"(?:srv +|main: ).{0,40}cleaning up before exit")
    def shutdown(self, match: Match, line: Line) -> None:
        server = self._server
        if server.other_is_starting:  # a process that ends before it loads, as when its port is in use
            server.other_is_starting = False
        elif server.first_line:
            server.shutdown = server.shutdown or line

    def facts(self) -> ServerFacts:
        server, last = self._server, self._describe_load()

        def first_unlike(end: _End) -> Line | None:
            return next((line for load, line in self._earlier[end].items() if load != last), None)

        return ServerFacts(
            addresses=tuple(server.addresses),
            shutdown=server.shutdown,
            other_server=server.other_server,
            has_logged_start=server.has_logged_start,
            timings=tuple(server.timings) if self.load_is_closed else (),
            earlier=EarlierLoads(first_unlike("none"), first_unlike("unclear"), first_unlike("shutdown")),
        )

    def _note_other_server(self, line: Line) -> None:
        self._server.other_server = self._server.other_server or line

    def _others_may_run(self) -> bool:
        """Whether a line about a shutdown or a reload could be an earlier server's."""
        return bool(self._earlier["none"] or self._earlier["unclear"])

    def _end(self, has_crashed: bool) -> _End:
        if self._server.shutdown:
            return "unclear" if self._others_may_run() else "shutdown"
        return "none" if self._server.ready and not has_crashed else "unclear"

    def _remember(self, end: _End) -> None:
        """Keep the current load as an earlier one. Two different loads are enough: the last can equal only one."""
        if self._server.first_line and len(loads := self._earlier[end]) < 2:
            loads.setdefault(self._describe_load(), self._server.first_line)
