"""Tables of line formats, each with the method that reads it."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from harness.parsers.lines import Line

Match = re.Match[str]
Handler = Callable[[Any, Match, Line], None]


class Format(NamedTuple):
    """One kind of line."""

    clue: str
    """A short RE2 pattern that finds every such line, and few others."""
    regex: re.Pattern[str]
    handler: Handler


class Formats(list[Format]):
    """The formats of one reader class, in the order in which they are tried."""

    def on(self, clue: str, pattern: str) -> Callable[[Handler], Handler]:
        """Register a method for the lines that match `pattern`."""

        def register(handler: Handler) -> Handler:
            self.append(Format(clue, re.compile(pattern), handler))
            return handler

        return register
