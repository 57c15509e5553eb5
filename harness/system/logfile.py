"""Logs on disk or on a pipe, as text in pieces."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import webencodings

from harness.parsers.lines import Log

_PIECE_BYTES = 1 << 20


def from_stream(stream: BinaryIO, name: str) -> Log:
    """UTF-8, or UTF-16 with its mark. Stray bytes become U+FFFD."""
    pieces, _ = webencodings.iter_decode(iter(partial(stream.read, _PIECE_BYTES), b""), "utf-8")
    return Log(name, pieces)


def from_file(path: Path) -> Log:
    def pieces() -> Iterator[str]:
        with path.open("rb") as stream:
            yield from from_stream(stream, path.name).pieces

    return Log(path.name, pieces())
