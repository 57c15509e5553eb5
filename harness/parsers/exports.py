"""Takes a log's own line out of a JSON record or a CSV row, as container engines and log services export them."""

import csv
import json
import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

CHAT = re.compile(r'"(?:content|prompt|messages)\\?":')

_MESSAGE_KEYS = ("log", "msg", "MESSAGE", "message", "textPayload")
_TIME_KEYS = {"time", "timestamp", "@timestamp", "date", "ts", "__time__"}
_COLUMN_NAMES = {"log", "msg", "message", "line", "text", "textpayload", "body", "content", "_raw"}
_QUOTED_FIELD = re.compile(r'(?:^|([,;\t]) ?)"(?:[^"]|"")*"(?:([,;\t])|\s*$)')
_MEMBER = re.compile(r' *("[\w@.]+": ?".*"),?\s*')
_DOCKER = re.compile(r'\{"log": ?"([^\\"{]*+)\\n"[,}]')
_ONE_ARRAY = re.compile(r'\[ ?\{ ?".*\}, ?\{ ?"')
_TIME = re.compile(r"\b20\d\d-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?|\b1\d{12}\b")
_DEPTH, _SAMPLE_LINES, _TIME_WITHIN = 8, 1000, 200


class Columns(NamedTuple):
    delimiter: str
    width: int


def columns_of(first_line: str) -> Columns | None:
    """Return the columns of a CSV file, if this line is its header."""
    for delimiter in ",;\t":
        names = [name.strip('"@ \r').lower() for name in first_line.split(delimiter)]
        if len(names) > 1 and _COLUMN_NAMES.intersection(names):
            return Columns(delimiter, len(names))
    return None


def unwrapped(text: str, columns: Columns | None) -> str:
    """Return the message. Where it is not known which field holds it, carriage returns separate all of them.

    Any other prefix may stay, because a foreign line is searched.
    """
    if (docker := _DOCKER.match(text)) and not columns:  # the usual export, and most of its lines need no parser
        return docker[1]
    if member := _MEMBER.fullmatch(text):  # of an indented JSON array
        text = f"{{{member[1]}}}"
    if not text.lstrip().startswith("{") and (fields := _fields(text, columns)):
        return "\r".join(map(_from_json, fields))
    return _from_json(text)


def _fields(text: str, columns: Columns | None) -> list[str]:
    quoted = None if columns or "{" in text.partition('"')[0] else _QUOTED_FIELD.search(text)
    if not (delimiter := columns.delimiter if columns else quoted and (quoted[1] or quoted[2] or ",")):
        return []
    with suppress(csv.Error):
        fields = next(csv.reader([text.rstrip()], delimiter=delimiter, strict=True, skipinitialspace=True))
        return fields if not columns or len(fields) == columns.width else []
    return []


def _from_json(text: str) -> str:
    for _ in range(2):  # llama.cpp's JSON may lie inside Docker's
        if (brace := text.find('{"')) < 0:
            brace = text.find('{ "')  # older journald
        if brace < 0:
            break
        if (message := _exported_message(_record(text[brace:]))) is not None:
            text = message
        elif (
            not text[:brace].strip("[ ")
            and not CHAT.search(text)
            and (record := _record(text[brace:].rstrip("],\r\n")))
        ):
            return "\r".join(
                _from_json(_first_line(each)) if each[:1] == "{" else _first_line(each)
                for each in _texts(record, _DEPTH)
            )
    return text


def message_of(text: str) -> str | None:
    """Return the first line of a message in llama.cpp's JSON. Any further lines are text that the message quotes."""
    message = _record(text).get("msg")
    return _first_line(message) if isinstance(message, str) else None


def _exported_message(record: dict[str, object]) -> str | None:
    """Return all lines of a log service's message, since such a service may join a traceback into one record."""
    keys = (*_MESSAGE_KEYS, *["content"] * bool(_TIME_KEYS & record.keys()))  # a reply has `content`, and no time
    for key in keys:
        if isinstance(message := record.get(key), str):
            return _first_line(message) if key == "msg" else message.strip("\n").replace("\n", "\r")
    return None


def why_unreadable(start: str) -> str | None:
    """Return what is wrong with the form of an export that begins with this text."""
    lines = start.lstrip().split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    if _ONE_ARRAY.match(lines[0]):
        return "the log is a JSON array on one line. Put each record on a line of its own, as `jq -c '.[]'` does"
    times = [found[0] for line in lines if (found := _TIME.search(line[:_TIME_WITHIN]))]
    back, forward = (sum(is_so(a, b) for a, b in pairwise(times)) for is_so in (operator.gt, operator.lt))
    if back > 2 and back > 4 * forward:
        return "the log has its newest line first. Export it with the oldest first, or reverse it with `tac`"
    return None


def _record(text: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(text), dict):
            return record
    return {}


def _first_line(message: str) -> str:
    return message.lstrip("\n").partition("\n")[0]


def _texts(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth and isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each, depth - 1)
