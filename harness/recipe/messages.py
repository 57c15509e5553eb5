"""The messages of a held-out row, in the forms that chat fine-tuning files have."""

import json
from typing import Any

from harness.parsers.answers import as_json, read_call
from harness.schema.server import Message

KEYS = ("role", "content", "tool_calls", "tool_call_id", "name")
"""The keys of a message that are sent."""

_MALFORMED = (ValueError, RecursionError, TypeError, KeyError, AttributeError)


def listed(value: Any) -> list[dict[str, Any]]:
    """Return a list of objects, with their keys in lower case. A CSV holds the list as JSON text."""
    items = json.loads(value) if isinstance(value, str) else value
    return [{key.lower(): text for key, text in each.items()} for each in items]


def read_messages(value: Any) -> list[Message]:
    """Raises `ValueError` with what is wrong."""
    try:
        messages = [_message(each, number) for number, each in enumerate(listed(value))]
    except _MALFORMED:
        messages = []
    if not messages:
        raise ValueError(
            "`messages` is not a list of objects with `role` and `content` as text or parts, or `tool_calls`"
        )
    if any(as_json(call["function"]["arguments"]) is None for each in messages for call in each.get("tool_calls", ())):
        raise ValueError("the arguments of a tool call are not JSON")
    return messages


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """A tool may also be given as its function alone."""
    try:
        functions = [each.get("function", each) for each in listed(value or [])]
        if all(isinstance(each["name"], str) for each in functions):
            return tuple({"type": "function", "function": each} for each in functions)
    except _MALFORMED:
        pass
    raise ValueError("`tools` is not a list of functions, each with a `name`")


def text_of(message: Message) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _message(given: dict[str, Any], number: int) -> Message:
    message = {"role": given["role"].strip().lower(), "content": given.get("content")}
    message |= {key: given[key] for key in ("tool_call_id", "name") if isinstance(given.get(key), str)}
    if calls := listed(given.get("tool_calls") or []):
        message["tool_calls"] = [
            {"id": call.get("id") or f"call{number:02}{n:03}", "type": "function", "function": read_call(call)}
            for n, call in enumerate(calls)
        ]
    if isinstance(content := message["content"], list):
        # Tables of data sets give every part every key, and fill the unused ones with null.
        message["content"] = [{key: value for key, value in part.items() if value is not None} for part in content]
        is_valid = all(isinstance(part["type"], str) for part in content) and isinstance(text_of(message), str)
    else:
        is_valid = isinstance(content, str) or (content is None and bool(calls))
    if not is_valid:
        raise TypeError
    return message
