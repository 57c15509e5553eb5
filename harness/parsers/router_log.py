"""A router's log holds its models' logs, each line behind the port of that model's process."""

import re
from collections.abc import Iterator
from functools import lru_cache

from harness.parsers.lines import Log, whole_blocks

ITSELF = ""
"""The owner of the lines that are about no one model."""

_SPAWN = re.compile(r"srv +\w+: spawning server instance with name=(.{1,200}?) on port (\d{1,5})\b")
_FORWARDED = re.compile(rb"\[(?<![^\s\"m]\[) {0,4}(\d{1,5})\] ")
_ABOUT = re.compile(r"srv +\w+: .{0,200}?\bname=(.{1,201})")
_PREFIX_CHARACTERS = 300


def is_of_a_router(start: str) -> bool:
    return "spawning server instance with name=" in start or bool(re.search(r"srv +\w+: starting .{0,20}router", start))


def owned_lines(log: Log) -> Iterator[tuple[str, str]]:
    """Yield each line after the name of the model that it is about."""
    return ((owner, line) for owner, run in owned_runs(log) for line in run[:-1].decode(errors="replace").split("\n"))


def owned_runs(log: Log) -> Iterator[tuple[str, bytes]]:
    """As `owned_lines`, with one or more whole lines at a time. Each keeps its line end."""
    names: dict[bytes, str] = {}
    for block in whole_blocks(log):
        start = 0
        while end := block.find(b"\n", start) + 1:
            line = block[start:end]
            if b"] " in line and (port := _known_port(line, names)):
                owner, more = names[port[1]], _run_of(port[0], port.start()).match(block, end)
                end = more.end() if more else end
            else:
                owner = _named_in(line.decode(errors="replace"), names) if b"name=" in line else ITSELF
            yield owner, block[start:end]
            start = end


@lru_cache(maxsize=4096)
def _run_of(tag: bytes, column: int) -> re.Pattern[bytes]:
    """Return a pattern for the lines that go on from the same model."""
    # Not `++`, which Python 3.11.2 gets wrong after a group.
    return re.compile(rb"(?>(?:.{%d}%b.*\n)+)" % (column, re.escape(tag)))


def _named_in(line: str, names: dict[bytes, str]) -> str:
    """Return the model that a line of the router's own is about, and note the port of a new one."""
    if spawn := _SPAWN.search(line):
        names[spawn[2].encode()] = spawn[1]
        return spawn[1]
    rest = f"{about[1].rstrip()} " if (about := _ABOUT.search(line)) else ""
    return max((name for name in names.values() if rest.startswith(f"{name} ")), key=len, default=ITSELF)


def _known_port(line: bytes, names: dict[bytes, str]) -> re.Match[bytes] | None:
    port = _FORWARDED.search(line, 0, _PREFIX_CHARACTERS)
    while port and port[1] not in names:
        port = _FORWARDED.search(line, port.end(), _PREFIX_CHARACTERS)
    return port
