"""A router's log holds its models' logs, each line behind the port of that model's process."""

import re
from collections.abc import Iterator

from harness.parsers.lines import Log, whole_lines

ITSELF = ""
"""The owner of the lines that are about no one model."""

_SPAWN = re.compile(r"srv +\w+: spawning server instance with name=(.{1,200}?) on port (\d{1,5})\b")
_FORWARDED = re.compile(r"\[(?<![^\s\"m]\[) {0,4}(\d{1,5})\] ")
_ABOUT = re.compile(r"srv +\w+: .{0,200}?\bname=(\S{1,200})")
_PREFIX_CHARACTERS = 300


def is_of_a_router(start: str) -> bool:
    return "spawning server instance with name=" in start or bool(re.search(r"srv +\w+: starting .{0,20}router", start))


def owned_lines(log: Log) -> Iterator[tuple[str, str]]:
    """Yield each line after the name of the model that it is about."""
    names: dict[str, str] = {}
    owner, tag, column = ITSELF, "\n", 0
    for line in whole_lines(log):
        if line.startswith(tag, column):  # most lines go on from the same model
            yield owner, line
        elif "] " in line and (port := _known_port(line, names)):
            owner, tag, column = names[port[1]], port[0], port.start()
            yield owner, line
        elif "name=" not in line:
            yield ITSELF, line
        elif spawn := _SPAWN.search(line):
            names[spawn[2]], tag = spawn[1], "\n"  # a port may be used again
            yield spawn[1], line
        else:
            about = _ABOUT.search(line)
            yield about[1] if about and about[1] in names.values() else ITSELF, line


def _known_port(line: str, names: dict[str, str]) -> re.Match[str] | None:
    port = _FORWARDED.search(line, 0, _PREFIX_CHARACTERS)
    while port and port[1] not in names:
        port = _FORWARDED.search(line, port.end(), _PREFIX_CHARACTERS)
    return port
