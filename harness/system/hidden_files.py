"""Hide secrets in files, in flat memory, without changing what the checks read from them."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

from harness.linear_regex import compile_for_bytes
from harness.redaction import HIDDEN, LOGIN_CLUE, Keep, KeepIn, Secrets, hide_logins, is_json
from harness.system import files, logfile

_PIECE_BYTES = 1 << 20
_LONGEST_LINE = 4 << 20
_OVERLAP_BYTES = 64 << 10
"""More than an escaped secret takes. This much of a stream is held back, in case a secret starts in it."""
_FREQUENT = 200
_BINARY = (".png", ".gguf", ".gz", ".xz")
_LOG_RECORD = re.compile(rb'\{ ?"(?:[^\n]*")?(?:type|log|msg|MESSAGE|message)" ?:')

_clean: set[tuple[tuple[int, ...] | None, Secrets]] = set()
"""The signatures of large files that are known to be free of some secrets. It saves reading them again."""


def hide_in_file(path: Path, secrets: Secrets) -> None:
    """Hide the secrets in a file. Line numbers stay, and a file that has no secret is not written.

    The file is replaced, so the program that writes it must have ended. Its name selects the rules.
    """
    if path.suffix in _BINARY or path.is_symlink() or (files.signature(path), secrets) in _clean:
        return
    with path.open("rb") as source:
        blocks, hide = _blocks_of(source, path, secrets), _hider_for(path, secrets)
        unchanged = 0
        for block in blocks:
            if (hidden := hide(block)) != block:
                _rewrite(path, unchanged, hidden, map(hide, blocks))
                break
            unchanged += len(block)
    _remember(path, secrets)


def copy_hiding(source_stream: BinaryIO, target: Path, secrets: Secrets) -> None:
    """Copy a log to `target` as UTF-8. No secret reaches the disk on the way."""
    pieces = (piece.encode(errors="replace") for piece in logfile.from_stream(source_stream, target.name).pieces)
    with files.replacing(target) as scratch, scratch.open("wb") as file:
        file.writelines(_hide_in_log(block, secrets) for block in _blocks(pieces, secrets))
    _remember(target, secrets)


def hide_in_live_log(pieces: Iterable[bytes], secrets: Secrets) -> Iterator[bytes]:
    """Yield a log without its secrets, each line as soon as it is whole."""
    return (_hide_in_log(block, secrets) for block in _blocks(pieces, secrets, is_live=True))


def _remember(path: Path, secrets: Secrets) -> None:
    if path.stat().st_size > _LONGEST_LINE:
        _clean.add((files.signature(path), secrets))


def _rewrite(path: Path, unchanged: int, first: bytes, rest: Iterable[bytes]) -> None:
    """Replace a file by its first `unchanged` bytes and the blocks that follow them."""
    with files.replacing(path) as scratch, path.open("rb") as source, scratch.open("wb") as target:
        shutil.copymode(path, scratch)
        for start in range(0, unchanged, _PIECE_BYTES):
            target.write(source.read(min(_PIECE_BYTES, unchanged - start)))
        target.write(first)
        target.writelines(rest)


def _blocks_of(source: BinaryIO, path: Path, secrets: Secrets) -> Iterator[bytes]:
    if path.suffix == ".json":
        return iter((source.read(),))
    if path.suffix == ".jsonl":
        return iter(lambda: source.read(_PIECE_BYTES) + source.readline(), b"")
    return _blocks(iter(partial(source.read, _PIECE_BYTES), b""), secrets)


def _blocks(pieces: Iterable[bytes], secrets: Secrets, is_live: bool = False) -> Iterator[bytes]:
    """Yield the same bytes, cut at line ends where possible, and never inside a secret."""
    overlap = max([_OVERLAP_BYTES, *(16 * len(value) for value in secrets.values)])
    rest = b""
    for piece in pieces:
        rest += piece
        limit = max(0, len(rest) - overlap)
        if not (cut := rest.rfind(b"\n", 0, None if is_live else limit) + 1 or (limit if limit > _LONGEST_LINE else 0)):
            continue
        if rest[cut - 1] != ord("\n") or any("\n" in value for value in secrets.values):
            cut = _cut_after_secrets(rest, cut, overlap, secrets)
        yield rest[:cut]
        rest = rest[cut:]
    yield rest


def _cut_after_secrets(data: bytes, cut: int, overlap: int, secrets: Secrets) -> int:
    for found in _clues(secrets).finditer(data, max(0, cut - overlap)):
        if found.start() >= cut:
            break
        # A clue in a URL is only the start of its secret, so the cut moves to the end of the word.
        word = re.compile(rb"\S{0,4096}\n?").match(data, found.end())
        cut = max(cut, word.end() if word else 0)
        if cut > len(data) - overlap // 2:
            break
    return cut


@lru_cache(maxsize=8)
def _clues(secrets: Secrets) -> Any:
    """Return the one search that finds every place where a secret may be."""
    return compile_for_bytes("|".join(filter(None, (secrets.pattern, LOGIN_CLUE))))


def _hider_for(path: Path, secrets: Secrets) -> Callable[[bytes], bytes]:
    hide_in_json = partial(_hide_in_json, is_ours=path.name.endswith((".observed.json", ".trace.jsonl")))
    if path.suffix == ".json":
        return partial(hide_in_json, secrets=secrets)
    if path.suffix in (".log", ".out"):
        return partial(_hide_in_log, secrets=secrets)
    return partial(_by_line, secrets=secrets, hide=hide_in_json if path.suffix == ".jsonl" else _hide_in_text)


def _by_line(block: bytes, secrets: Secrets, hide: Callable[[bytes, Secrets], bytes]) -> bytes:
    """Pass each line that may hold a secret through `hide`. Lines that share a secret are passed together."""
    spans: list[list[int]] = []
    for found in _clues(secrets).finditer(block):
        start, end = found.span()
        if not spans or start >= spans[-1][1]:
            spans.append([block.rfind(b"\n", 0, start) + 1, 0])
        if end > spans[-1][1]:
            spans[-1][1] = block.find(b"\n", end - 1) + 1 or len(block)
    pieces, done = [], 0
    for start, end in spans:
        pieces += [block[done:start], hide(block[start:end], secrets)]
        done = end
    return b"".join([*pieces, block[done:]]) if spans else block


def _hide_in_text(text: bytes, secrets: Secrets, keep_in: KeepIn | None = None) -> bytes:
    hidden = secrets.hide_values(text, keep_in).decode(errors="surrogateescape")
    return hide_logins(hidden).encode(errors="surrogateescape")


def _hide_in_log(block: bytes, secrets: Secrets) -> bytes:
    if not (first := _clues(secrets).search(block)):
        return block
    if block.count(first[0]) > _FREQUENT:
        block = _hide_frequent(block, first[0].decode(errors="replace"), secrets)
    return _by_line(block, secrets, _hide_in_log_line)


def _hide_frequent(block: bytes, value: str, secrets: Secrets) -> bytes:
    """Hide one plain value in many lines at once, for speed. Lines that need more care are left as they are."""
    from harness.parsers.own_words import lines_to_treat_singly

    if not re.fullmatch(r"[\w.+/=-]+", value) or [each for each in secrets.values if value in each] != [value]:
        return block
    pieces, done = [], 0
    for start, end in (*lines_to_treat_singly(block), (len(block), len(block))):
        pieces += [block[done:start].replace(value.encode(), HIDDEN.encode()), block[start:end]]
        done = end
    return b"".join(pieces)


def _hide_in_log_line(line: bytes, secrets: Secrets) -> bytes:
    return _hide_in_json(line, secrets) if _LOG_RECORD.match(line) else _hide_in_text(line, secrets, _own_words_in)


def _hide_in_json(data: bytes, secrets: Secrets, is_ours: bool = False) -> bytes:
    """Hide the secrets in string values. A file that is not JSON, such as one cut short, is taken as a log."""
    if not is_json(text := data.decode(errors="surrogateescape")):
        return _hide_in_text(data, secrets, _own_words_in)
    return secrets.hide_in_json(text, is_ours=is_ours, keep_in=_own_words_in).encode(errors="surrogateescape")


def _own_words_in(line: bytes) -> Keep:
    from harness.parsers.own_words import own_words_in  # compiles patterns that most runs never need

    return own_words_in(line)
