"""Tool calls in OpenAI's form, as fine-tuning files and servers write them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from harness.parsers.answers import as_json

Call = dict[str, str]
"""A function's `name`, and its `arguments` as JSON text."""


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
