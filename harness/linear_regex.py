"""Searches over bytes with RE2, whose time is linear in the text, whatever the text holds.

RE2 comes as google-re2, or as pyre2 where that has no wheel: on macOS 14 from Python 3.15 on. Both are named `re2`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import re2

_IS_GOOGLES = hasattr(re2, "Options")
_TOKEN = re.compile(r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\.")


def compile_for_bytes(pattern: str, within_lines: bool = False) -> Any:
    """With `within_lines`, no match holds a line's end."""
    memory = max(48 << 20, 64 * len(pattern))
    if not _IS_GOOGLES:
        re2.set_fallback_notification(re2.FALLBACK_EXCEPTION)
        if within_lines:
            pattern = _TOKEN.sub(_without_line_ends, pattern)
        return re2.compile(pattern.encode(), max_mem=memory)
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.never_capture, options.never_nl, options.max_mem = True, within_lines, memory
    options.log_errors = False  # the message would quote the pattern
    return re2.compile(pattern.encode(), options)


def _without_line_ends(token: re.Match[str]) -> str:
    """Rewrite a class of characters, or an escape."""
    if token[0].startswith("[^"):
        return rf"{token[0][:-1].removesuffix('-')}\n{'-' * token[0].endswith('-]')}]"
    return r"[ \t\r]" if token[0] == r"\s" else token[0].replace(r"\s", r" \t\r")


def compile_set(patterns: Sequence[str]) -> Callable[[bytes], Iterable[int] | None]:
    """Return a function that gives the indexes of the patterns that occur in some bytes."""
    if not _IS_GOOGLES:
        compiled = [compile_for_bytes(pattern) for pattern in patterns]
        return lambda data: [index for index, each in enumerate(compiled) if each.contains(data)]
    together = re2.Set.SearchSet()
    for pattern in patterns:
        together.Add(pattern)
    together.Compile()
    match: Callable[[bytes], Iterable[int] | None] = together.Match
    return match
