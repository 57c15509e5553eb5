"""The form of a server's answer: its fields and their types, without their values."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

_TYPES = {bool: "a boolean", int: "a number", float: "a number", str: "text", list: "a list", dict: "an object"}
_DEEPEST = 12


def fields_of(text: str) -> dict[str, str]:
    """The events of a stream, and the items of a list, add up. A null or an empty list says nothing of its content."""
    if counters := re.findall(r"^(\w+:\w+)[ {]", text, re.MULTILINE):  # of /metrics
        return {"": "an object", **dict.fromkeys(counters, "a number")}
    found: dict[str, set[str]] = {}
    for document in re.findall(r"^data: ?(\{.*)", text, re.MULTILINE) or [text]:
        with suppress(ValueError, RecursionError):
            for path, kind in _walk(json.loads(document), "", _DEEPEST):
                found.setdefault(path, set()).add(kind)
    return {path: " or ".join(sorted(kinds - {"null"})) or "null" for path, kinds in found.items()}


def _walk(value: object, path: str, depth: int) -> Iterator[tuple[str, str]]:
    yield path, "null" if value is None else _TYPES[type(value)]
    if isinstance(value, dict) and depth:
        for key, inner in value.items():
            yield from _walk(inner, f"{path}.{key}".removeprefix("."), depth - 1)
    elif isinstance(value, list) and depth:
        for inner in value:
            yield from _walk(inner, f"{path}[]", depth - 1)
