"""YAML read as mappings, lists and text. The schema, not YAML's type guessing, decides what is a number."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from harness.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000
MAX_DEPTH = 20
MAX_CHARACTERS = 4 * MAX_BYTES

KeyPath = tuple[str | int, ...]

_Entry = tuple[int, yaml.Node]
"""The line of a mapping's key, and its value."""

_MERGE = "<<"
_NULLS = {"", "~", "null", "Null", "NULL"}


@dataclass
class Document:
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    duplicates: list[tuple[KeyPath, int]] = field(default_factory=list)
    """Each repeated key, with the line that repeats it."""
    values: int = 0
    characters: int = 0


def read_file(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}", "Give the path of a YAML file.") from None
    if len(raw) > MAX_BYTES:
        hint = "Check the path."
        raise UsageError(f"{path}: over {MAX_BYTES // 1024} KiB, too large for a recipe, pin or matrix", hint)
    return parse(raw, str(path))


def parse(text: bytes | str, origin: str) -> Document:
    document = Document()
    try:
        node = _compose(text)
        document.data = _plain(node, (), document) if node else None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{origin}{line}: not valid YAML: {error.problem}", _advice(error, text)) from None
    except yaml.YAMLError:
        raise UsageError(f"{origin}: not UTF-8 or UTF-16 text", "Save the file as UTF-8.") from None
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{origin}: {error}", "Write the values out, with fewer aliases and levels.") from None
    return document


@lru_cache(maxsize=16)
def _compose(text: bytes | str) -> yaml.Node | None:
    """The cells of a matrix read the same pins and recipes, and parsing is slow. Nothing changes the nodes."""
    _check_size(text)
    node: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    return node


def _advice(error: yaml.MarkedYAMLError, text: bytes | str) -> str:
    if "\\t" in str(error.problem):
        return "Indent with spaces: YAML does not allow tabs."
    if isinstance(text, bytes) and "\N{NO-BREAK SPACE}".encode() in text:
        return "The file has no-break spaces, as text from a web page may. Replace them with plain ones."
    return "Check the indentation and the quotes."


def _check_size(text: bytes | str) -> None:
    # This runs before composing, which recurses. A value takes three events at most: its key, its start and its end.
    depth = 0
    for count, event in enumerate(yaml.parse(text, yaml.BaseLoader)):
        if count > 3 * MAX_VALUES:
            raise ValueError(f"more than {MAX_VALUES} values")
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} deep")


def _plain(node: yaml.Node, path: KeyPath, document: Document) -> Any:
    _count_value(document, len(path))
    document.characters += len(str(path[-1:])) + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
    if document.characters > MAX_CHARACTERS:
        raise ValueError(f"more than {MAX_CHARACTERS:,} characters, with aliases expanded")
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, (*path, index), document) for index, item in enumerate(node.value)]
    mapping: dict[str, Any] = {}
    for key, (line, value) in _entries(node, path, len(path), document).items():
        document.lines[(*path, key)] = line
        mapping[key] = _plain(value, (*path, key), document)
    return mapping


def _count_value(document: Document, depth: int) -> None:
    document.values += 1
    if document.values > MAX_VALUES or depth > MAX_DEPTH:
        raise ValueError(f"more than {MAX_VALUES} values or {MAX_DEPTH} levels, with aliases expanded")


def _entries(node: yaml.Node, path: KeyPath, depth: int, document: Document) -> dict[str, _Entry]:
    """Return a mapping's entries, with those of its merge key. Its own keys win, then earlier merged mappings."""
    own: dict[str, _Entry] = {}
    for key_node, value in node.value:
        key, line = key_node.value, key_node.start_mark.line + 1
        if not isinstance(key, str):
            raise ValueError(f"line {line}: a key must be plain text")
        if key in own:
            document.duplicates.append(((*path, key), line))
        own.setdefault(key, (line, value))
    if not any(key.value == _MERGE and not key.style for key, _ in node.value):
        return own
    line, value = own.pop(_MERGE)
    merged: dict[str, _Entry] = {}
    for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
        if not isinstance(source, yaml.MappingNode):
            raise ValueError(f"line {line}: << takes a mapping, or a list of mappings")
        document.values += len(source.value)  # also the entries that are overridden, since reading them takes time
        _count_value(document, depth + 1)
        for key, entry in _entries(source, path, depth + 1, document).items():
            merged.setdefault(key, entry)
    return merged | own
