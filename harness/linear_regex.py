"""Searches over bytes with RE2, whose time is linear in the text, whatever the text holds.

RE2 comes as google-re2, or as pyre2 where that has no wheel: on macOS 14 from Python 3.15 on. Both are named `re2`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import re2

_IS_GOOGLES = hasattr(re2, "Options")


def compile_for_bytes(pattern: str, within_lines: bool = False) -> Any:
    """With `within_lines`, no match holds a line's end."""
    memory = max(48 << 20, 64 * len(pattern))
    if not _IS_GOOGLES:
        re2.set_fallback_notification(re2.FALLBACK_EXCEPTION)
        if within_lines:
            pattern = pattern.replace("[^", r"[^\n").replace(r"\s", r"[ \t\r]")
        return re2.compile(pattern.encode(), max_mem=memory)
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.never_capture, options.never_nl, options.max_mem = True, within_lines, memory
    options.log_errors = False  # the message would quote the pattern
    return re2.compile(pattern.encode(), options)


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
