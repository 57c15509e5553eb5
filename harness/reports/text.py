"""Untrusted text, made safe to show."""

import re
from collections.abc import Mapping, Sequence

from harness.redaction import hide_logins

# GitHub Actions obeys `::name::` at the start of a line and `##[name]` anywhere; Azure obeys `##vso[`.
_WORKFLOW_COMMAND = re.compile(r"(?<=:)(?<!\w:)(?=:[\w-])|(?<=\\n:)(?=:)|(?<=#)(?=#(?:vso)?\[)")


def inert(text: str) -> str:
    """One line that cannot steer a terminal or a CI runner."""
    text = hide_logins(text)
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return _WORKFLOW_COMMAND.sub(" ", text)


def size(count: int) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} B"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def aligned(table: Sequence[Mapping[str, str]]) -> list[str]:
    """The header and the rows, in columns. Figures are set flush right."""
    names = list(dict.fromkeys(name for row in table for name in row))
    columns = [[inert(name), *(inert(row.get(name, "")) for row in table)] for name in names]
    return ["  ".join(cells).rstrip() for cells in zip(*map(_padded, columns), strict=True)]


def _padded(cells: list[str]) -> list[str]:
    width, figures = max(map(len, cells)), all(re.fullmatch(r"[\d.,]*( \w?i?B|%)?", cell) for cell in cells[1:])
    return [cell.rjust(width) if figures else cell.ljust(width) for cell in cells]


def markdown_section(title: str, table: Sequence[Mapping[str, str]]) -> str:
    names = list(table[0])
    lines = [
        map(for_markdown, names),
        ["---"] * len(names),
        *([for_markdown(row[name]) for name in names] for row in table),
    ]
    return "\n".join([f"### {for_markdown(title)}", "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def for_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$@!]|:(?=/)|(?<=www)\.", lambda found: f"&#{ord(found[0])};", inert(text))
