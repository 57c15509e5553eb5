"""Change the string values of a JSON text, and keep its keys, numbers and layout."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

_TOKEN = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+")(\s*:)?|[{}]')


class Value(NamedTuple):
    text: str
    keys: tuple[str, ...]
    """The keys of the objects around the value, outermost first."""
    previous: str
    """The string before it under the same key, as in a command line. Empty if there is none."""


def replace_strings(text: str, change: Callable[[Value], str]) -> str | None:
    """Return the text with each string value passed through `change`, or `None` if the text is not JSON."""
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return None
    keys: list[str] = []
    previous = ""

    def visit(token: re.Match[str]) -> str:
        nonlocal previous
        before, previous = previous, ""
        if token[0] == "{":
            keys.append("")
        elif token[0] == "}":
            keys.pop()
        elif token[2]:
            keys[-1] = json.loads(token[1])
        else:
            previous = json.loads(token[1])
            if (changed := change(Value(previous, tuple(keys), before))) != previous:
                return json.dumps(changed)
        return token[0]

    return _TOKEN.sub(visit, text)
