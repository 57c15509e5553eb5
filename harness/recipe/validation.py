"""Validate data against a schema, and describe every mistake in plain words."""

import copy
import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from harness.recipe.yaml_text import Document, KeyPath
from harness.schema.recipe import Sdist

Model = TypeVar("Model", bound=BaseModel)

_MOST_MISTAKES = 200
_PLAIN_WORDS = {
    "missing": "is required",
    "string_type": "must be text; put it in quotes, or write '' for an empty value",
    "tuple_type": "must be a list, such as [one, two]",
    "dict_type": "must be a mapping of names to values",
    "model_type": "must be a mapping of keys to values",
    "int_parsing": "must be a whole number",
    "float_parsing": "must be a number",
    "int_type": "must be a whole number",
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
}


@dataclass(frozen=True)
class Mistake:
    key: KeyPath
    text: str
    line: int | None = None

    def describe(self, where: str) -> str:
        dotted = ".".join(str(part) for part in self.key)
        return f"{where}: {dotted}: {self.text}" if dotted else f"{where}: {self.text}"

    def in_file(self, file: str, document: Document) -> str:
        known = (document.lines.get(self.key[:length]) for length in range(len(self.key), 0, -1))
        line = self.line or next(filter(None, known), None)
        return self.describe(f"{file}:{line}" if line else file)


def nearest(word: str, choices: Iterable[str]) -> str:
    """Advice for a wrong name: the closest valid one, or all of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"did you mean {by_lower[close[0]]!r}?"
    return f"choose from {', '.join(by_lower.values())}"


def duplicates(document: Document) -> Iterator[Mistake]:
    for key, line in document.duplicates:
        yield Mistake(key, f"duplicate key; line {document.lines[key]} has it too", line)


def validate(model: type[Model], data: Any) -> tuple[Model | None, list[Mistake]]:
    """Return the mistakes, and the model without the keys that hold them, if those keys are optional."""
    try:
        return model.model_validate(data, by_name=False), []
    except ValidationError as error:
        mistakes = [_mistake(model, detail) for detail in error.errors()[:_MOST_MISTAKES]]
        if (more := error.error_count() - _MOST_MISTAKES) > 0:
            return None, [*mistakes, Mistake((), f"and {more:,} more mistakes")]
    rest = copy.deepcopy(data)
    for mistake in mistakes:
        _drop(rest, mistake.key)
    try:
        return model.model_validate(rest, by_name=False), mistakes
    except ValidationError:
        return None, mistakes


def _drop(data: Any, key: KeyPath) -> None:
    if key and isinstance(data, dict):
        if len(key) > 1 and isinstance(data.get(key[0]), dict):
            _drop(data[key[0]], key[1:])
        else:
            data.pop(key[0], None)


def _mistake(model: type[BaseModel], detail: ErrorDetails) -> Mistake:
    key = tuple(part for part in detail["loc"] if part != "[key]")
    kind = detail["type"]
    if kind == "extra_forbidden":
        return Mistake(key, f"unknown key; {_key_advice(model, key)}")
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", detail["ctx"]["expected"])
        return Mistake(key, f"{detail['input']!r:.80} is not valid; {nearest(str(detail['input']), choices)}")
    if key == ("format",):
        return Mistake(key, "this llama-harness reads format 1; upgrade it to read later ones")
    said = re.sub(r"^(Input|String|Value) should", "must", detail["msg"].removeprefix("Value error, "))
    return Mistake(key, _PLAIN_WORDS.get(kind, said))


def _key_advice(model: type[BaseModel], key: KeyPath) -> str:
    *parents, name = key
    parents = [part for part in parents if not isinstance(part, int)]
    if parents[-1:] == ["from"]:
        return nearest(str(name), Sdist.model_fields)
    paths = list(_keys(model, ()))
    siblings = [path[-1] for path in paths if list(path[:-1]) == parents]
    elsewhere = [".".join(path) for path in paths if path[-1] == name]
    is_misplaced = elsewhere and f"{name}s" not in siblings
    return f"did you mean {elsewhere[0]!r}?" if is_misplaced else nearest(str(name), siblings)


def _keys(model: type[BaseModel], parents: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for name, field in model.model_fields.items():
        path = (*parents, field.serialization_alias or name)
        yield path
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _keys(kind, path)
