"""The kinds of value that several sections of a recipe share."""

import re
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from harness.ggml_types import FILE_TYPES


def lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def split_at_commas(value: object) -> object:
    return [word.strip() for word in value.split(",")] if isinstance(value, str) else value


def on_or_off(value: object) -> object:
    word = lower(value)
    return {"true": "on", "yes": "on", "false": "off", "no": "off"}.get(word, word) if isinstance(word, str) else word


def _share(value: object) -> object:
    if isinstance(value, str) and value.strip().endswith("%"):
        with suppress(ValueError):
            return float(value.strip()[:-1]) / 100
    return value


def _quantization(value: str) -> str:
    name = value.strip().upper()
    name = f"{name}_M" if name in ("Q3_K", "Q4_K", "Q5_K") else name
    if name not in FILE_TYPES.values():
        raise ValueError(f"{value!r} is not a type of llama-quantize, such as Q4_K_M, Q8_0 or F16")
    return name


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
Sha256 = Annotated[str, ANY_CASE, shaped("[0-9a-f]{64}", "is not a SHA-256 of 64 hex digits")]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Seconds = Annotated[int, Field(ge=1, le=7 * 24 * 3600)]
Natural = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share, json_schema_input_type=float | str)]
Quantization = Annotated[str, AfterValidator(_quantization)]
COMMAS = BeforeValidator(split_at_commas, json_schema_input_type=list[str | float | bool] | str | float)
"""A list may also be written as `a, b`, or as its one value."""
