"""Reads a log from a file or a pipe, as text in pieces."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import webencodings

from harness.parsers.lines import Log

_PIECE_BYTES = 1 << 20


def from_stream(stream: BinaryIO, name: str) -> Log:
    """Decode a stream as UTF-8, or as UTF-16 if it starts with that mark. Stray bytes become U+FFFD."""
    pieces, _ = webencodings.iter_decode(iter(partial(stream.read, _PIECE_BYTES), b""), "utf-8")
    return Log(name, pieces)


def from_file(path: Path, start: int = 0) -> Log:
    """Decode a file from byte `start` on. The file is opened when the first piece is read."""

    def pieces() -> Iterator[str]:
        with path.open("rb") as stream:
            if start:  # a pipe cannot seek
                stream.seek(start)
            yield from from_stream(stream, path.name).pieces

    return Log(path.name, pieces())
