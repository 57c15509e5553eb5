"""A held-out answer or a reply, read as JSON or as tool calls in OpenAI's form."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

Call = dict[str, str]
"""A function's `name`, and its `arguments` as JSON text."""

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def as_json(text: str) -> str | None:
    """One spelling for each JSON value, in which 1 is 1.0 and is not true."""
    fenced = _FENCE.fullmatch(text.strip())
    with suppress(ValueError, RecursionError, OverflowError):
        value = json.loads(
            fenced[1] if fenced else text, parse_float=lambda n: int(f) if (f := float(n)).is_integer() else f
        )
        return json.dumps(value, sort_keys=True)
    return None


def read_call(call: Mapping[str, Any]) -> Call:
    """Raises `TypeError`, `KeyError` or `AttributeError` for another shape. Arguments may be text or an object."""
    function = call.get("function") or call
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"name": function["name"].strip(), "arguments": text}


def are_same_calls(made: Iterable[Call], wanted: Iterable[Call]) -> bool:
    """Compare names and parsed arguments. Calls that are made together may come in any order."""
    ours, theirs = (
        sorted((each["name"], as_json(each["arguments"]) or "") for each in calls) for calls in (made, wanted)
    )
    return ours == theirs
