"""The base of everything that is stored as YAML or JSON, and the kinds of value that its formats share."""

import ast
import inspect
import re
import textwrap
from contextlib import suppress
from itertools import pairwise
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema


class Frozen(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
        json_schema_serialization_defaults_required=True,
    )

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        """Describe each field by its docstring. `use_attribute_docstrings` would read the source at every start."""
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        docstrings = {name: text for owner in reversed(cls.__mro__) for name, text in _docstrings(owner).items()}
        for name, field in cls.model_fields.items():
            if name in docstrings and (key := field.serialization_alias or name) in properties:
                properties[key]["description"] = docstrings[name]
        return schema


def _docstrings(owner: type) -> dict[str, str]:
    """Return the string that follows each field in the source of a class."""
    if not issubclass(owner, Frozen):
        return {}
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    except OSError:  # installed without its source
        return {}
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = inspect.cleandoc(text)
    return found


def lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def split_at_commas(value: object) -> object:
    return [word.strip() for word in value.split(",")] if isinstance(value, str) else value


def _share(value: object) -> object:
    if isinstance(value, str) and value.strip().endswith("%"):
        with suppress(ValueError):
            return float(value.strip()[:-1]) / 100
    return value


def shaped(pattern: str, message: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value, re.DOTALL):
            raise ValueError(f"{value!r} {message}")
        return value

    return AfterValidator(check)


_NO_NUL = shaped(r"[^\0\ud800-\udfff]*", "holds a NUL or bytes that are not text")
ANY_CASE = BeforeValidator(lower)

# Scalars reach these classes as they were typed, so `ON` and `0123` stay what they are.
Scalar = Annotated[str, _NO_NUL, BeforeValidator(lambda value: value, json_schema_input_type=str | float | bool)]
Text = Annotated[str, Field(min_length=1), _NO_NUL]
Name = Annotated[str, shaped(r"(?!-)[\w.+-]+", "is not a plain name: leave out any -D, ':TYPE' or '='")]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Natural = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share, json_schema_input_type=float | str)]
LIST = BeforeValidator(as_list, json_schema_input_type=list[str] | str)
"""A list may also be written as its one value."""
COMMAS = BeforeValidator(split_at_commas, json_schema_input_type=list[str | float | bool] | str | float)
"""A list may also be written as `a, b`, or as its one value."""
