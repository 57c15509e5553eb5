"""The files and the key that a recipe's `server` section names, read before any work."""

import csv
import os
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from harness.errors import UsageError
from harness.llama_flags import Flag
from harness.parsers.answers import as_json
from harness.recipe.command import TAKES_FILES
from harness.recipe.held_out import HeldOutSet, read_set
from harness.recipe.inputs import Named, in_arguments
from harness.schema.recipe import Recipe


@dataclass(frozen=True)
class ServerInputs:
    held_out: HeldOutSet | None = None
    template: str | None = None
    api_key: str | None = None
    extras: tuple[Named, ...] = ()
    """What the arguments name beside the model."""


def read_inputs(recipe: Recipe, api_key: str | None = None) -> ServerInputs:
    """Read and check the held-out set, the template and the API key. Raises `UsageError`."""
    if (server := recipe.server) is None:
        return ServerInputs()
    options = [(flag.replace("_", "-"), value) for flag, value in pairwise(recipe.server_words)]
    for flag, value in options:
        if TAKES_FILES.fullmatch(flag) and not all(path.startswith("/") for path in _paths(flag, value)):
            raise UsageError(f"{flag} {value}: the server runs in an empty folder", "Give an absolute path.")
    extras = tuple(in_arguments(recipe.server_words, recipe.run.env))
    held_out = read_set(Path(server.held_out.path), server.held_out.system_prompt) if server.held_out else None
    if held_out and server.held_out and server.held_out.match == "json":
        for example in held_out.examples:
            if not example.calls and as_json(example.answer) is None:
                hint = "Fix the answer, or change server.held_out.match."
                raise UsageError(f"{server.held_out.path}:{example.line}: the answer is not JSON", hint)
    with_tools = (each for each in held_out.examples if each.tools or each.calls) if held_out else iter(())
    if held_out and server.client and (row := next(with_tools, None)):
        hint = "Leave out server.client, so that the rows go straight to the server."
        raise UsageError(f"{held_out.filename}:{row.line}: a client cannot be given tools, or show a tool call", hint)
    key = api_key or _api_key(recipe, dict(options))
    if key and not re.fullmatch(r"[!-~]+", key):
        raise UsageError("the API key holds a space, a line end or a letter outside ASCII", "Copy it again.")
    deployed = Flag("--chat-template-file", "templates").values(recipe.server_words, recipe.run.env)
    template = server.template or (deployed[-1] if deployed and server.command else None)
    return ServerInputs(held_out, template and _read(template), key, extras)


def _paths(flag: str, value: str) -> list[str]:
    """Return a flag's paths. Adapters and control vectors are given as `FILE,FILE` or `FILE:SCALE,FILE:SCALE`."""
    paths = next(csv.reader(value.splitlines()), []) if flag.startswith(("--lora", "--control-vector")) else [value]
    return [path.rsplit(":", 1)[0] for path in paths] if flag.endswith("-scaled") else paths


def _api_key(recipe: Recipe, flags: dict[str, str]) -> str | None:
    assert recipe.server
    if name := recipe.server.api_key_env:
        if not os.environ.get(name):
            raise UsageError("the variable that server.api_key_env names is not set", "Set it to the API key.")
        return os.environ[name]
    keys = re.sub(r"(?m)^\s*#.*", "", _read(flags["--api-key-file"])) if "--api-key-file" in flags else ""
    keys = flags.get("--api-key") or keys or recipe.run.env.get("LLAMA_API_KEY", "")
    return re.split(r"[,\n]", keys.strip())[0] or None


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        hint = "Check the recipe's server section, or the server's command line."
        raise UsageError(f"{path}: {getattr(error, 'strerror', 'not UTF-8 text')}", hint) from None
