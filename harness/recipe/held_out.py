"""A held-out set, from JSONL or CSV as people save them. No row is dropped in silence."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import webencodings

from harness.errors import UsageError
from harness.schema.server import Message

MAX_BYTES = 64 << 20
_MOST_TITLE_LINES = 20
_MOST_NAMED = 10
_COLUMNS = ("messages", "question", "context", "answer")
_SHAPE = "Each row needs `messages` that end with the assistant's answer, or `question` and `answer`."

Row = tuple[int, Mapping[str, Any] | str]
"""A line's number, with its fields or with what is wrong with it."""


@dataclass(frozen=True)
class Example:
    line: int
    messages: tuple[Message, ...]
    answer: str


@dataclass(frozen=True)
class HeldOutSet:
    filename: str
    sha256: str
    examples: tuple[Example, ...]
    titles: tuple[int, ...]
    """The lines above the data that were taken for a title."""


def read_set(path: Path, system_prompt: str | None = None) -> HeldOutSet:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path}: over the limit of {MAX_BYTES >> 20} MiB", "Use a sample of the set.")
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}", "server.held_out.path is relative to the recipe.") from None
    except UnicodeError:
        raise UsageError(f"{path}: not UTF-8 or UTF-16 text", 'Save it as JSONL, or as "CSV UTF-8".') from None
    examples, titles = parse_set(text, str(path), system_prompt)
    return HeldOutSet(path.name, hashlib.sha256(data).hexdigest(), examples, titles)


def parse_set(text: str, name: str, system_prompt: str | None) -> tuple[tuple[Example, ...], tuple[int, ...]]:
    lines = io.StringIO(text, newline=None).readlines()
    start, rows = _find_rows(lines, name)
    examples, broken = [], []
    for line, fields in rows:
        try:
            examples.append(_example(line, fields, system_prompt))
        except ValueError as error:
            broken.append(f"{name}:{line}: {error}")
    if broken:
        more = [f"and {len(broken) - _MOST_NAMED} more broken rows"] if len(broken) > _MOST_NAMED else []
        raise UsageError("\n".join([*broken[:_MOST_NAMED], *more]), f"Mend or remove them. {_SHAPE}")
    if not examples:
        raise UsageError(f"{name}: the set is empty", _SHAPE)
    return tuple(examples), tuple(number for number, line in enumerate(lines[:start], 1) if not _is_blank(line))


def _is_blank(line: str) -> bool:
    return not line.strip(' \t\n,;|"\xa0')


def _find_rows(lines: list[str], name: str) -> tuple[int, Iterator[Row]]:
    """The index of the CSV's header or of the first JSON line, and the rows from there."""
    filled = [index for index, line in enumerate(lines) if not _is_blank(line)]
    for index, delimiter in product(filled[:_MOST_TITLE_LINES], ",;\t|"):
        line = lines[index].strip()
        if re.match(r"\[\s*(\{|$)", line):
            raise UsageError(f"{name}: this is one JSON array", "Write one object on each line, as `jq -c .[]` does.")
        # A first row that has lost its brace is a broken row, and no title.
        if line.startswith("{") or re.search(r'"\s*:\s*["\[]', line):
            return index, _json_rows(lines, index)
        columns = [word.strip(' "\xa0').lower() for word in lines[index].rstrip("\n").split(delimiter)]
        if "messages" in columns or {"question", "answer"} <= set(columns):
            return index, _csv_rows(lines, index, delimiter)
    if filled:
        raise UsageError(f"{name}: neither JSON lines nor a CSV header with `question` and `answer`", _SHAPE)
    return 0, iter(())


def _json_rows(lines: list[str], start: int) -> Iterator[Row]:
    for number, line in enumerate(lines[start:], start + 1):
        try:
            if line.strip():
                row = json.loads(line)
                yield number, _by_column(list(row.items())) if isinstance(row, dict) else "not a JSON object"
        except (ValueError, RecursionError) as error:
            yield number, f"not JSON: {getattr(error, 'msg', 'too deep or too large')}"


def _csv_rows(lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(lines[start:], delimiter=delimiter, strict=True, skipinitialspace=True)
    number = start + 1
    try:
        header = next(reader)
        width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
        number = start + reader.line_num + 1
        for values in reader:
            if any(value.strip() for value in values):
                fits = len(values) >= width and not any(value.strip() for value in values[width:])
                wrong = f"{len(values)} fields under a header of {width}; quote a value that holds {delimiter!r}"
                yield number, _by_column(list(zip(header, map(str.strip, values), strict=False))) if fits else wrong
            number = start + reader.line_num + 1
    except csv.Error as error:
        yield number, f"not CSV from here on ({error}); a quote inside a quoted value is written twice"


def _by_column(pairs: list[tuple[str, Any]]) -> Mapping[str, Any] | str:
    known = [(column, value) for name, value in pairs if (column := name.strip().lower()) in _COLUMNS]
    return dict(known) if len(dict(known)) == len(known) else "a column is given twice"


def _example(line: int, fields: Mapping[str, Any] | str, system_prompt: str | None) -> Example:
    if isinstance(fields, str):
        raise ValueError(fields)
    question, context, answer = (_as_text(fields.get(key)) for key in ("question", "context", "answer"))
    messages = _messages(fields["messages"]) if fields.get("messages") else [{"role": "user", "content": question}]
    if messages[-1]["role"] == "assistant":
        last = messages.pop()["content"]
        answer = answer or last
    if not (messages and messages[-1]["role"] == "user" and messages[-1]["content"].strip()):
        raise ValueError("no question: the answer must follow a message of the user")
    if not answer.strip():
        raise ValueError("no answer")
    if context.strip():
        first = next(message for message in messages if message["role"] == "user")
        first["content"] = f"<context>{context}</context>\n{first['content']}"
    if system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    json.dumps([messages, answer], ensure_ascii=False).encode()  # a lone surrogate raises a ValueError
    return Example(line, tuple(messages), answer)


def _as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _messages(value: Any) -> list[Message]:
    try:
        listed = json.loads(value) if isinstance(value, str) else value
        lowered = ({key.lower(): text for key, text in each.items()} for each in listed)
        messages = [{"role": each["role"].strip().lower(), "content": each["content"]} for each in lowered]
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        messages = []
    if not messages or not all(isinstance(each["content"], str) for each in messages):
        raise ValueError("`messages` is not a list of objects with `role` and `content` as text")
    return messages
