"""The screen that ends each command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Row = tuple[str, str]


@dataclass(frozen=True)
class Screen:
    word: str
    headline: str
    rows: tuple[Row, ...]
    table: Sequence[Mapping[str, str]] = ()
