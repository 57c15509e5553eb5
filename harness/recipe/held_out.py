"""Read a held-out set from JSONL or CSV. Whatever is not used gets a notice or an error."""

import csv
import hashlib
import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import Any

import webencodings

from harness.errors import UsageError
from harness.parsers.answers import Call
from harness.recipe.messages import KEYS, listed, read_messages, read_tools, text_of
from harness.schema.server import Message

MAX_BYTES = 64 << 20
MAX_ROWS = 100_000
MAX_LINES = 2_000_000
"""A spreadsheet may save a million empty rows, and a value may have many lines."""
MAX_LINE_CHARACTERS = 4 << 20

_MOST_TITLE_LINES = 20
_MOST_NAMED = 10
_COLUMNS = ("messages", "system", "question", "context", "answer", "tools")
_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("response_format", "json_schema", "chat_template_kwargs"), (dict,)),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "seed", "top_k"), (int,)),
    **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens"), (int,)),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p"), (int, float)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repeat_penalty"), (int, float)),
    **dict.fromkeys(("grammar", "reasoning_effort", "reasoning_format"), (str,)),
    "tool_choice": (str, dict),
    "parallel_tool_calls": (bool,),
    "stop": (str, list),
    "logit_bias": (dict, list),
}
"""The fields of a request that bear on its reply. A column of that name with another type is the set's own data."""
_SHAPE = "Each row needs `messages` that end with the assistant's answer, or `question` and `answer`."
_BOM = "\ufeff"


@dataclass(frozen=True)
class Example:
    line: int
    messages: tuple[Message, ...]
    answer: str
    tools: tuple[dict[str, Any], ...] = ()
    calls: tuple[Call, ...] = ()
    """The tool calls that are the right answer."""
    body: dict[str, Any] = field(default_factory=dict)
    """The row's other fields of a request, such as `tool_choice`."""


@dataclass(frozen=True)
class HeldOutSet:
    filename: str
    sha256: str
    examples: tuple[Example, ...]
    titles: tuple[int, ...]
    """The lines above the data that were taken for a title."""
    notices: tuple[str, ...] = ()
    """What else the file holds that is not scored or sent: repeated headers, unknown columns."""


@dataclass(frozen=True)
class _Row:
    line: int
    cells: Sequence[tuple[str, Any]] = ()
    """Each column's name, in lower case, and its value."""
    error: str = ""
    is_header: bool = False


def read_set(path: Path, system_prompt: str | None = None) -> HeldOutSet:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise _too_large(str(path), f"{MAX_BYTES >> 20} MiB")
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}", "server.held_out.path is relative to the recipe.") from None
    except UnicodeError:
        raise UsageError(f"{path}: not UTF-8 or UTF-16 text", 'Save it as JSONL, or as "CSV UTF-8".') from None
    return parse_set(text, str(path), system_prompt, hashlib.sha256(data).hexdigest())


def parse_set(text: str, name: str, system_prompt: str | None, sha256: str = "") -> HeldOutSet:
    lines = _split_lines(text, name)
    start, rows = _find_rows(lines, name)
    examples, broken, headers = [], [], []
    unused: dict[str, None] = {}
    for count, row in enumerate(rows, 1):
        if count > MAX_ROWS:
            raise _too_large(name, f"{MAX_ROWS:,} rows")
        if row.is_header:
            headers.append(str(row.line))
            continue
        try:
            examples.append(_example(row, system_prompt))
            unused |= dict.fromkeys(_unused_names(row))
        except ValueError as error:
            broken.append(f"{name}:{row.line}: {error}")
    if broken:
        raise UsageError("\n".join(_first_few(broken, " broken rows")), f"Fix or remove them. {_SHAPE}")
    if not examples:
        raise UsageError(f"{name}: the set is empty", _SHAPE)
    titles = tuple(number for number, line in enumerate(lines[:start], 1) if not _is_blank(line))
    notices = tuple(f"{Path(name).name}: {notice}" for notice in _notices(headers, list(unused)))
    return HeldOutSet(Path(name).name, sha256, tuple(examples), titles, notices)


def _split_lines(text: str, name: str) -> list[str]:
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise _too_large(name, f"{MAX_LINES:,} lines")
    # Files that were joined have a BOM at the start of each part.
    lines = [line.removeprefix(_BOM) for line in io.StringIO(text, newline=None)]
    if max(map(len, lines), default=0) > MAX_LINE_CHARACTERS:
        summary = f"{name}: a line is over the limit of {MAX_LINE_CHARACTERS:,} characters"
        raise UsageError(summary, "Write one row on each line, and remove rows that are this long.")
    return lines


def _too_large(name: str, limit: str) -> UsageError:
    return UsageError(f"{name}: over the limit of {limit}", "Use a sample of the set.")


def _first_few(items: list[str], noun: str = "") -> list[str]:
    return [*items[:_MOST_NAMED], f"and {len(items) - _MOST_NAMED} more{noun}"] if len(items) > _MOST_NAMED else items


def _notices(headers: list[str], unused: list[str]) -> Iterator[str]:
    if headers:
        yield f"a repeated header is not scored: line {', '.join(_first_few(headers))}."
    if unused:
        known = f"{', '.join(_COLUMNS)}, and fields of a request such as tool_choice"
        yield f"not sent to the model: {', '.join(_first_few(unused))}. The known columns are {known}."


def _unused_names(row: _Row) -> Iterator[str]:
    """Yield the columns, and the keys of messages, that hold a value and are not read."""
    sent = _request_fields(row)
    for name, value in row.cells:
        if name not in (*_COLUMNS, *sent) and _as_text(value).strip():
            yield f"the column {name!r:.40}" if name else "a column without a name"
        elif name == "messages" and value:
            keys = (key for message in listed(value) for key in message if message[key] is not None)
            yield from (f"the key {key!r:.40} of a message" for key in keys if key not in KEYS)
    fields = dict(row.cells)
    if fields.get("messages") and _as_text(fields.get("question")).strip():
        yield "the column 'question', in rows that have messages"


def _request_fields(row: _Row) -> dict[str, Any]:
    values = ((name, _typed(value, _FIELDS[name])) for name, value in row.cells if name in _FIELDS)
    return {name: value for name, value in values if value not in (None, "")}


def _typed(value: Any, kinds: tuple[type, ...]) -> Any:
    """A CSV's cell holds JSON as text, and pandas writes whole numbers as 1.0 in a column with gaps."""
    readings = [value]
    with suppress(ValueError, TypeError, RecursionError):
        readings.insert(0, json.loads(value.lower() if bool in kinds and isinstance(value, str) else value))
    readings += [int(each) for each in readings if isinstance(each, float) and each.is_integer()]
    return next((each for each in readings if type(each) in kinds), None)


def _is_blank(line: str) -> bool:
    return not line.strip(' \t\n,;|"\xa0')


def _column_name(text: str) -> str:
    return text.strip().strip('"').strip().lower()


def _find_rows(lines: list[str], name: str) -> tuple[int, Iterator[_Row]]:
    """Return the index of the CSV's header or of the first JSON line, and the rows from there."""
    filled = list(islice((index for index, line in enumerate(lines) if not _is_blank(line)), _MOST_TITLE_LINES))
    for index, delimiter in product(filled, ",;\t|"):
        line = lines[index].strip()
        if re.match(r"\[\s*(\{|$)", line):
            raise UsageError(f"{name}: this is one JSON array", "Write one object on each line, as `jq -c .[]` does.")
        # A first row without its opening brace is a broken row, not a title.
        if line.startswith("{") or re.search(r'"\s*:\s*["\[]', line):
            return index, (_json_row(n, text) for n, text in enumerate(lines[index:], index + 1) if text.strip())
        if _can_be_header(set(map(_column_name, line.split(delimiter)))):
            return index, _csv_rows(lines, index, delimiter)
    if filled:
        raise UsageError(f"{name}: neither JSON lines nor a CSV header with `question` and `answer`", _SHAPE)
    return 0, iter(())


def _can_be_header(names: set[str]) -> bool:
    return "messages" in names or {"question", "answer"} <= names


def _json_row(number: int, line: str) -> _Row:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError) as error:
        return _Row(number, error=f"not JSON: {getattr(error, 'msg', 'too deep or too large')}")
    if not isinstance(data, dict):
        return _Row(number, error="not a JSON object")
    # pandas gives an empty cell as NaN.
    cells = [(_column_name(name), None if _is_nan(value) else value) for name, value in data.items()]
    # Converting joined CSV files leaves their headers as rows.
    repeated = {name for name, value in cells if isinstance(value, str) and _column_name(value) == name}
    return _Row(number, cells, is_header=_can_be_header(repeated))


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _csv_rows(lines: list[str], start: int, delimiter: str) -> Iterator[_Row]:
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(lines[start:], delimiter=delimiter, strict=True, skipinitialspace=True)
    number = start + 1
    try:
        header = [_column_name(name) for name in next(reader)]
        number = start + reader.line_num + 1
        for values in reader:
            if any(value.strip() for value in values):
                yield (row := _csv_row(number, header, values, delimiter))
                if row.is_header:  # the next file's columns may be in another order
                    header = [_column_name(value) for value in values]
            number = start + reader.line_num + 1
    except csv.Error as error:
        yield _Row(number, error=f"not CSV from here on ({error}); a quote inside a quoted value is written twice")


def _csv_row(number: int, header: list[str], values: list[str], delimiter: str) -> _Row:
    names = set(map(_column_name, values))
    if _can_be_header(names) and names <= {*header, *_COLUMNS, ""}:
        return _Row(number, is_header=True)
    if {"question", "answer"} <= names:
        return _Row(number, error="a second header, with other columns than the first")
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    if len(values) < width or any(value.strip() for value in values[width:]):
        error = f"{len(values)} fields under a header of {width}; quote a value that holds {delimiter!r}"
        return _Row(number, error=error)
    return _Row(number, list(zip(header, map(str.strip, values), strict=False)))


def _example(row: _Row, system_prompt: str | None) -> Example:
    """Raises `ValueError` with what is wrong with the row."""
    known = [(name, value) for name, value in row.cells if name in _COLUMNS]
    fields = dict(known)
    if row.error or len(fields) < len(known):
        raise ValueError(row.error or "a column is given twice")
    system, question, context, answer = (_as_text(fields.get(key)) for key in _COLUMNS[1:5])
    asked: list[Message] = [{"role": "user", "content": question}]
    messages = read_messages(fields["messages"]) if fields.get("messages") else asked
    calls: tuple[Call, ...] = ()
    if messages[-1]["role"] == "assistant":
        last = messages.pop()
        answer, calls = answer or text_of(last), tuple(each["function"] for each in last.get("tool_calls", ()))
    if not (messages and _can_be_answered(messages[-1])):
        raise ValueError("no question: the answer must follow a message of the user, or a tool's result")
    if not (answer.strip() or calls):
        raise ValueError("no answer")
    if context.strip():
        _add_context(next((each for each in messages if each["role"] == "user"), messages[-1]), context)
    sent = _with_system(messages, system, system_prompt)
    example = Example(row.line, sent, answer, read_tools(fields.get("tools")), calls, _request_fields(row))
    try:
        text = json.dumps(vars(example), ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise ValueError("`tools`, `messages` or another field holds NaN or Infinity, which JSON cannot send") from None
    text.encode()  # a lone surrogate raises a ValueError
    return example


def _can_be_answered(message: Message) -> bool:
    content = message["content"]
    return message["role"] == "tool" or (
        message["role"] == "user" and bool(content.strip() if isinstance(content, str) else content)
    )


def _add_context(message: Message, context: str) -> None:
    text, content = f"<context>{context}</context>\n", message["content"] or ""
    message["content"] = text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]


def _with_system(messages: list[Message], column: str, default: str | None) -> tuple[Message, ...]:
    """Put the row's `system` column first or, if the row has no system message, the recipe's."""
    if messages[0]["role"] == "system":
        if column.strip() not in ("", text_of(messages[0]).strip()):
            raise ValueError("`system` differs from the system message in `messages`")
        return tuple(messages)
    text = column if column.strip() else default
    return ({"role": "system", "content": text}, *messages) if text else tuple(messages)


def _as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
