"""A bounded reader of GGUF headers. It walks arrays and hashes them, and builds no value for their items."""

import hashlib
import math
import mmap
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.ggml_types import TENSOR_TYPES

MAX_KEYS = 65_536
MAX_TENSORS = 131_072
MAX_ARRAY_STRINGS = 5_000_000
MAX_HEADER_BYTES = 256 << 20
_MAX_DIMENSIONS = 4

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_SPECIAL_TYPES = (3, 4)  # of tokens: control and user-defined
SAFETENSORS = "is a safetensors file, not a GGUF"
_TRUNCATED = "is truncated or damaged: its header runs past the end of the file"


class HeaderError(ValueError):
    """The message continues a sentence that starts with the file's name."""


@dataclass(frozen=True)
class Array:
    length: int
    sha256: str
    """The hash of the array's items, as the file stores them."""
    offset: int = field(default=0, compare=False)
    """The position of the first item."""


@dataclass(frozen=True)
class Tensor:
    name: str
    type: int
    offset: int
    """The tensor's position, from the start of the file."""
    bytes: int
    shape: tuple[int, ...] = ()


Value = int | float | bool | str | Array


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Value]
    tensors: tuple[Tensor, ...]
    bytes: int

    def text(self, key: str) -> str | None:
        value = self.metadata.get(key)
        return value.encode(errors="replace").decode() if isinstance(value, str) else None

    def number(self, key: str) -> int | None:
        value = self.metadata.get(key)
        return value if type(value) is int else None

    def token_ids(self) -> dict[str, int]:
        """The keys that name a token, such as the one that ends a turn."""
        keys = (key for key in self.metadata if key.startswith("tokenizer.ggml.") and key.endswith("_token_id"))
        return {key: number for key in keys if (number := self.number(key)) is not None}


def read_header(path: Path) -> Header:
    """Read the header, and check that the file is long enough for the tensors that it lists."""
    with path.open("rb") as file:
        start = file.read(64)
        if not start.startswith(b"GGUF"):
            raise HeaderError(_what_it_is(start))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Reader(data).header()


def read_token(path: Path, number: int) -> str:
    """Return the text of one token of the vocabulary, or "" if there is no such token."""
    tokens = read_header(path).metadata.get("tokenizer.ggml.tokens")
    if not (isinstance(tokens, Array) and 0 <= number < tokens.length):
        return ""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data, suppress(HeaderError):
        reader = _Reader(data)
        reader.at = tokens.offset
        reader.skip(reader.size_of_strings(number))
        return reader.string().encode(errors="replace").decode()
    return ""


def read_special_tokens(path: Path, header: Header) -> dict[int, tuple[str, int]]:
    """Return the text and the type of each control token and each user-defined one, and of those that a key names."""
    tokens, types = (header.metadata.get(f"tokenizer.ggml.{name}") for name in ("tokens", "token_type"))
    if not (isinstance(tokens, Array) and isinstance(types, Array)):
        return {}
    named, found = set(header.token_ids().values()), {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data, suppress(HeaderError):
        reader, passed = _Reader(data), 0
        reader.at = types.offset
        kinds = struct.unpack_from(f"<{types.length}i", data, reader.skip(4 * types.length))
        reader.at = tokens.offset
        for number, kind in enumerate(kinds[: tokens.length]):
            if kind in _SPECIAL_TYPES or number in named:
                reader.skip(reader.size_of_strings(number - passed))
                found[number], passed = (reader.string().encode(errors="replace").decode(), kind), number + 1
    return found


def _what_it_is(start: bytes) -> str:
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself (`git lfs pull` fetches that)"
    if start[8:10] == b'{"':
        return SAFETENSORS
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "is a web page, not a GGUF"
    if start[:4] in {b"tjgg", b"lmgg", b"fmgg"}:
        return "is in the GGML format that llama.cpp dropped in 2023"
    return f"is not a GGUF: it starts with {start[:4]!r}"


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.at = 4
        self.strings_left = MAX_ARRAY_STRINGS

    def header(self) -> Header:
        version = self.scalar("I")
        if version not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
            raise HeaderError(f"is a {kind} GGUF; only little-endian versions 2 and 3 can be read")
        tensor_count, key_count = self.count(MAX_TENSORS, "tensors"), self.count(MAX_KEYS, "metadata keys")
        metadata: dict[str, Value] = {}
        for _ in range(key_count):
            key = self.string()
            if key in metadata:
                raise HeaderError(f"is damaged: it has the key {key!r:.80} twice")
            metadata[key] = self.value(self.scalar("I"))
        entries = [self.tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise HeaderError("is damaged: general.alignment is not a power of two")
        return Header(metadata, self.tensors(entries, self.at + -self.at % alignment), self.at)

    def skip(self, size: int) -> int:
        """Step over `size` bytes, and return where they start."""
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise HeaderError(_TRUNCATED)
        if self.at > MAX_HEADER_BYTES:
            raise HeaderError(f"has a header over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return start

    def scalar(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self.skip(struct.calcsize(code)))[0]

    def count(self, limit: int, what: str, code: str = "Q") -> int:
        count: int = self.scalar(code)
        if count > limit:
            raise HeaderError(f"claims {count:,} {what}, over the limit of {limit:,}")
        return count

    def string(self) -> str:
        start = self.skip(self.scalar("Q"))
        return self.data[start : self.at].decode(errors="surrogateescape")

    def value(self, kind: int) -> Value:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self.array()
        value: Value = self.scalar(_scalar_code(kind))
        return value

    def array(self) -> Array:
        kind = self.scalar("I")
        if kind == _STRING:
            length = self.count(self.strings_left, "strings in its arrays")
            self.strings_left -= length
            start = self.skip(self.size_of_strings(length))
        else:
            length = self.scalar("Q")
            start = self.skip(length * struct.calcsize(_scalar_code(kind)))
        with memoryview(self.data) as whole, whole[start : self.at] as items:
            return Array(length, hashlib.sha256(items).hexdigest(), start)

    def size_of_strings(self, count: int) -> int:
        # A vocabulary has up to a million of these, so the loop does as little as it can.
        data, at, length_at = self.data, self.at, struct.Struct("<Q").unpack_from
        try:
            for _ in range(count):
                at += 8 + length_at(data, at)[0]
        except (struct.error, OverflowError):
            raise HeaderError(_TRUNCATED) from None
        return at - self.at

    def tensor_entry(self) -> tuple[int, str, int, tuple[int, ...]]:
        name = self.string().encode(errors="replace").decode()
        dimensions = self.count(_MAX_DIMENSIONS, "dimensions for a tensor", "I")
        shape = tuple(self.scalar("Q") for _ in range(dimensions))
        kind, offset = self.scalar("I"), self.scalar("Q")
        return offset, name, kind, shape

    def tensors(self, entries: list[tuple[int, str, int, tuple[int, ...]]], base: int) -> tuple[Tensor, ...]:
        entries.sort()
        limits = [*(base + entry[0] for entry in entries[1:]), len(self.data)]
        tensors = []
        for (offset, name, kind, shape), limit in zip(entries, limits, strict=False):
            known, values = TENSOR_TYPES.get(kind), math.prod(shape)
            # A type newer than our table is assumed to fill the space up to the next tensor.
            size = values // known.block_values * known.block_bytes if known else max(limit - base - offset, 1)
            tensors.append(Tensor(name, kind, base + offset, size, shape))
        if (needed := max((tensor.offset + tensor.bytes for tensor in tensors), default=0)) > len(self.data):
            raise HeaderError(f"is truncated: it has {len(self.data):,} bytes, and its tensors need {needed:,}")
        return tuple(tensors)


def _scalar_code(kind: int) -> str:
    if kind == _ARRAY:
        raise HeaderError("has nested arrays, which llama.cpp cannot read")
    if kind not in _SCALARS:
        raise HeaderError(f"is damaged: its header has the unknown value type {kind}")
    return _SCALARS[kind]
