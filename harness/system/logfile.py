"""Reads a log from a file or a pipe, as text in pieces."""

import gzip
import io
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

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


def from_any_stream(stream: BinaryIO, name: str) -> Log:
    """As `from_stream`, for a log that may be gzipped. Reading a damaged one raises `gzip.BadGzipFile`."""
    start = stream.read(2)
    whole = io.BufferedReader(_Joined(start, stream))
    return Log(name, _unzipped(whole, name)) if start == b"\x1f\x8b" else from_stream(whole, name)


def _unzipped(stream: BinaryIO, name: str) -> Iterator[str]:
    try:
        with gzip.open(stream) as plain:
            yield from from_stream(cast("BinaryIO", plain), name).pieces
    except (EOFError, zlib.error) as error:
        raise gzip.BadGzipFile(str(error)) from None


class _Joined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, start: bytes, rest: BinaryIO) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
