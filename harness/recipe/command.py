"""Expand a recipe's `server.command`: its model goes to `model`, and its variables to `run.env`."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from harness.llama_flags import MODEL, ROUTER, as_flag
from harness.parsers.command_line import parted, read_text, read_words
from harness.recipe.paths import with_other_model
from harness.recipe.pins import absolute
from harness.recipe.validation import Mistake

TAKES_FILES = re.compile(
    r"--(?!hf-|log-)[\w-]+-(?:file|path)|--(?:lora|control-vector)(?:-scaled)?|-(?:m|md|mm|jf|lcs)"
    r"|--(?:path|model|mmproj|model-draft|spec-draft-model|lookup-cache-static|mcp-servers-config|ple|shard)"
    r"|--models-(?:dir|preset)"
)


def expand(data: dict[str, Any], base: Path) -> list[Mistake]:
    """Expanding a second time changes nothing."""
    if not (isinstance(server := data.get("server"), dict) and (given := server.get("command"))):
        return []
    try:
        if isinstance(given, str):
            line = read_text(given, os.environ, partial(_environment_file, base))
        elif isinstance(given, list) and all(isinstance(word, str) for word in given):
            line = read_words(given)
        else:
            return []  # validation says what it must be
    except ValueError as error:
        del server["command"]
        return [Mistake(("server", "command"), str(error))]
    words = list(anchored(line.words, folder := Path(absolute(line.folder, base))))
    models = MODEL.values(words)  # with one, llama-server does not route
    server["command"] = list(parted(words, MODEL, ROUTER)[1]) if models else words
    if models:
        data["model"] = with_other_model(data.get("model"), models[-1])
    if line.env and isinstance(run := data.setdefault("run", {}), dict) and isinstance(run.get("env", {}), dict):
        run["env"] = {
            **run.get("env", {}),
            **{name: [*anchored((name, value), folder)][1] for name, value in line.env.items()},
        }
    return []


def _environment_file(base: Path, name: str) -> str:
    """A - before the name says that the file need not exist."""
    try:
        return Path(absolute(name.removeprefix("-"), base)).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        if name.startswith("-") and isinstance(error, FileNotFoundError):
            return ""
        raise ValueError(f"EnvironmentFile {name}: {error.strerror}; copy it here, or use Environment") from None


def anchored(words: Sequence[str], base: Path) -> Iterator[str]:
    """Make the paths absolute, because the server runs in an empty folder. Adapters are given as `FILE,FILE`."""
    for flag, word in zip(map(as_flag, ("", *words)), words, strict=False):
        parts = word.split(",") if flag.startswith(("--lora", "--control-vector")) else [word]
        yield ",".join(absolute(part, base) for part in parts) if TAKES_FILES.fullmatch(flag) and word else word
