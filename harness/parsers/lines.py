"""Finds the wanted lines in a log's text, and removes what other programs have wrapped them in."""

import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from harness.linear_regex import compile_for_bytes, compile_set
from harness.parsers.exports import CHAT, Columns, columns_of, message_of, unwrapped
from harness.schema.results import Citation

MAX_LINE = 2000
"""The rest of a longer line is not read. llama.cpp's own lines are far shorter."""

Origin = Literal["foreign", "text", "json"]
"""Who made a log: someone else, or our own run, with llama.cpp writing text or JSON lines."""

T = TypeVar("T")

_JSON_LINE = 1 << 16
# The escape byte, and what terminals, syslog, JSON and pastes make of it. A search for each is faster than one for all.
_ESCAPES = tuple(each.encode() for each in ("\x1b", "^[", "#033", "\\u001b", "\u241b", "\ufffd"))
_COLOURS = tuple(re.compile(re.escape(each) + rb"\[[0-9;?]*[A-Za-z]") for each in _ESCAPES)
_PREFIX = re.compile(r"(?:\d+\.\d\d\.\d{3}\.\d{3} )?[IWED] ")
_BYTE_ARRAY = re.compile(rb'"MESSAGE" ?: ?\[([\d, ]+)\]')
_METADATA = re.compile(r"(?:print_info|llm_load_print_meta): general\.")
# Compilers right-align the line number in five columns, which tells it from a number in a wrapper's prefix.
_SOURCE_ECHO = re.compile(
    r"(?:\S+ )? *\d{1,5} \| "
    r"|(?:[\w.: -]+ \|)?[^|]*\| (?<=(?: {5}\d| {4}\d\d| {3}\d{3}| {2}\d{4}|(?<!task) \d{5}) \| )"
)
_BARE_SOURCE_ECHO = re.compile(rb"\n *\d{1,5} \| [^\r\n]*")
_RETURNS = re.compile(rb"\r\r+")  # each terminal that a line has passed through adds one
_HEADING = b"CMake Error"  # its message follows, and may hold a compiler's whole output
_ERROR = b" error"  # an installer may have wrapped the rest of it
_AFTER_HEADING, _AFTER_ERROR, _MOST_FOLLOWING = 500, 3, 5000


class Log(NamedTuple):
    """A log's name and its text, in pieces of any size. The pieces can be read only once."""

    name: str
    pieces: Iterable[str]


class Line(NamedTuple):
    """One line of a log, without colours or JSON around it."""

    file: str
    number: int
    text: str
    from_logger: bool = True
    """False for what a program that logs JSON printed directly. Such text may show a failure, never a placement."""

    def cite(self) -> Citation:
        return Citation(file=self.file, line=self.number, text=valid_text(self.text.strip()[:300]))


def valid_text(text: str) -> str:
    """Replace lone surrogates, which JSON can hold and a record cannot."""
    return text.encode(errors="replace").decode()


def any_of(patterns: Iterable[str]) -> Any:
    """Compile patterns into one search over bytes. RE2 takes linear time, whatever the log holds."""
    either = "|".join(f"(?:{pattern})" for pattern in patterns)
    return compile_for_bytes(f"(?:{either}).*", within_lines=True)  # to the line's end, so that a line is found once


class Sieve(Generic[T]):
    """Tells which of many patterns a line holds, at the cost of one search."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        listed = list(entries)
        self._items, self._match = [item for _, item in listed], compile_set([pattern for pattern, _ in listed])

    def sift(self, text: str) -> list[T]:
        """Return the items whose pattern is in `text`, in the order that they were given."""
        found = self._match(text.encode("utf-8", "replace"))
        return list(map(self._items.__getitem__, sorted(found))) if found else []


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
            # A search would try a leading word from each of its letters, and can only succeed from the first.
            self.append(Format(clue, re.compile(rf"\b{pattern}" if pattern.startswith(r"\w+") else pattern), handler))
            return handler

        return register


Search = Callable[[Any], Iterator[Line]]
"""Finds lines in one block of a log, given a pattern made by `any_of`."""


@dataclass
class _Following:
    """Counts the lines after an error. They are read whatever they hold, since its words may be wrapped over them."""

    due: int = 0
    allowed: int = _MOST_FOLLOWING

    def after(self, raw: bytes) -> None:
        wanted = _AFTER_HEADING if _HEADING in raw else _AFTER_ERROR if _ERROR in raw else 0
        self.allowed -= bool(self.due)
        self.due = min(max(self.due - 1, wanted), self.allowed)


def scan(
    log: Log, wanted: Any, origin: Origin = "foreign", after_block: Callable[[Search], None] | None = None
) -> Iterator[Line]:
    """Yield each line that `wanted`, made by `any_of`, finds. Then an empty one, numbered as the last whole line.

    In a foreign log, the lines that follow an error come too.
    `after_block` may search each block again, for lines that are common and seldom matter.
    """
    number, columns = 1, None
    following = _Following() if origin == "foreign" else None
    for whole in _blocks(log.pieces):
        block = _without_source(_plain(whole)) if origin == "foreign" else whole
        if number == 1 and origin == "foreign":
            columns = columns_of(block.partition(b"\n")[0][:MAX_LINE].decode(errors="replace"))
        search = partial(_lines, log.name, origin, columns, block, number)
        number = yield from search(wanted, following)
        if after_block:
            after_block(search)
    yield Line(log.name, number - 1, "")


def _lines(
    file: str,
    origin: Origin,
    columns: Columns | None,
    block: bytes,
    number: int,
    wanted: Any,
    following: _Following | None = None,
) -> Generator[Line, None, int]:
    """Yield the wanted lines of a block that starts at line `number`, and return the next block's number."""
    counted, is_foreign, from_logger = 0, origin == "foreign", True
    for start, end in _spans(block, wanted, following):
        number += block.count(b"\n", counted, start)
        counted = start
        text = block[start:end][:_JSON_LINE].decode("utf-8", "replace")
        if not is_foreign:
            text, from_logger = _own(text, origin)
        elif columns or '"' in text:
            text = unwrapped(text, columns)
        # A progress bar redraws itself with carriage returns, and the next message follows on its line.
        for part in text.split("\r") if is_foreign else (text,):
            kept = part[:MAX_LINE].rstrip(" \t\r\n\ufffd")
            if "got exception" in kept:  # its cause matters, also if a chat is quoted after it
                kept = CHAT.split(kept)[0]
            if kept and not _is_quotation(kept):
                yield Line(file, number, kept, from_logger)
    return number + block.count(b"\n", counted)


def whole_blocks(log: Log) -> Iterator[bytes]:
    """Yield a log in UTF-8, in parts that each end with a line's end."""
    return (block if block.endswith(b"\n") else block + b"\n" for block in _blocks(log.pieces))


def _blocks(pieces: Iterable[str]) -> Iterator[bytes]:
    """Yield the same text, cut only at line ends."""
    rest = b""
    for piece in pieces:
        block, newline, tail = piece.encode(errors="replace").rpartition(b"\n")
        if newline:
            yield rest + block + newline
            rest = b""
        rest = (rest + tail)[:_JSON_LINE]
    if rest:
        yield rest


def _plain(block: bytes) -> bytes:
    """Remove colours, which compilers put inside `file:1:2: error:`, and the NULs of UTF-16 without its mark."""
    block = block.replace(b"\0", b"")
    if block.find(b'"MESSAGE"', 0, _JSON_LINE) >= 0:  # each of journald's records has one
        block = _BYTE_ARRAY.sub(_as_string, block)
    if b"\r" in block and b"\r\r" in block:
        block = _RETURNS.sub(b"\r", block)
    if b"\xc2" in block:  # a search for one byte is much faster than one for two
        block = block.replace("\N{NO-BREAK SPACE}".encode(), b" ")
    for escape, colour in zip(_ESCAPES, _COLOURS, strict=True):
        if escape[0] in block and escape in block:
            block = colour.sub(b"", block)
    return block


def _as_string(array: re.Match[bytes]) -> bytes:
    """Turn a list of bytes into a string. journald's JSON uses such a list for a message with colours."""
    message = bytes(int(each) % 256 for each in re.findall(rb"\d{1,3}", array[1]))
    return b'"MESSAGE":' + json.dumps(message.decode(errors="replace"), ensure_ascii=False).encode()


def _without_source(block: bytes) -> bytes:
    """Blank the source that a compiler echoes. `_is_quotation` would drop it too, but one line at a time."""
    return _BARE_SOURCE_ECHO.sub(b"\n", block) if b"^" in block else block  # its caret points into the source


def _spans(block: bytes, wanted: Any, following: _Following | None) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each wanted line, and of each line that is due after an error."""
    matches, end = wanted.finditer(block), 0
    if following and not (following.due or (following.allowed and (_ERROR in block or _HEADING in block))):
        following = None
    while end < len(block):
        if following and following.due:
            start, end = end, block.find(b"\n", end) + 1 or len(block)
        elif (match := next(matches, None)) is None:
            return
        else:
            at, line_end = match.span()
            if at < end:  # given already, as it follows an error
                continue
            start, end = block.rfind(b"\n", 0, at) + 1, line_end + 1
        yield start, end
        if following:
            following.after(block[start:end])


def _is_quotation(text: str) -> bool:
    """Whether the line repeats what a model, a prompt or a source file says."""
    return (
        " - kv " in text
        or (": general." in text and bool(_METADATA.search(text)))
        or ('"' in text and bool(CHAT.search(text)))
        or ("example_format" in text or "Model metadata: " in text)
        or (" | " in text and bool(_SOURCE_ECHO.match(text)))
        or (text.endswith(");") and '"' in text)  # nvcc and older compilers echo source without a line number
    )


def _own(text: str, origin: Origin) -> tuple[str, bool]:
    if origin == "json":
        message = message_of(text)
        return (text, False) if message is None else (message, True)
    prefix = _PREFIX.match(text)
    return text[prefix.end() if prefix else 0 :], True
