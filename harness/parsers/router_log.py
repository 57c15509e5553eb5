"""A router's log holds its models' logs, each line behind the port of that model's process."""

import re
from collections.abc import Iterator

from harness.parsers.lines import Log, whole_lines

ITSELF = ""
"""The owner of the lines that are about no one model."""

_SPAWN = re.compile(r"srv +\w+: spawning server instance with name=(.{1,200}?) on port (\d{1,5})\b")
_FORWARDED = re.compile(r"(?:^|[\s\"m])\[ {0,4}(\d{1,5})\] ")
_ABOUT = re.compile(r"srv +\w+: .{0,200}?\bname=(\S{1,200})")
_PREFIX_CHARACTERS = 300


def is_of_a_router(start: str) -> bool:
    return "spawning server instance with name=" in start or bool(re.search(r"srv +\w+: starting .{0,20}router", start))


def owned_lines(log: Log) -> Iterator[tuple[str, str]]:
    """Yield each line after the name of the model that it is about."""
    names: dict[str, str] = {}
    for line in whole_lines(log):
        ports = (each[1] for each in _FORWARDED.finditer(line, 0, _PREFIX_CHARACTERS))
        if name := next(filter(None, map(names.get, ports)), None):
            yield name, line
        elif spawn := _SPAWN.search(line):
            names[spawn[2]] = spawn[1]
            yield spawn[1], line
        else:
            about = _ABOUT.search(line)
            yield about[1] if about and about[1] in names.values() else ITSELF, line
