"""The recipe inside a record. A record is untrusted, and a recipe can run programs."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.backends import BACKENDS
from harness.errors import UsageError
from harness.recipe import pins
from harness.recipe.yaml_text import KeyPath
from harness.redaction import HIDDEN
from harness.schema.recipe import Recipe
from harness.schema.settings import is_loopback

_MAX_BYTES = 16 << 20
_PLAIN_VALUE = re.compile(r"[\w.,;*+-]*")
_PLAIN_OPTION = re.compile(
    r"(GGML|LLAMA)_(?!.*(FLAG|PATH|DIR|TOOLCHAIN))\w+|CMAKE_\w+_ARCHITECTURES|\w*GPU_TARGETS|BUILD_SHARED_LIBS|CMAKE_BUILD_TYPE"
)
_DRIVER_VARIABLES = {name for backend in BACKENDS.values() for name in backend.driver_variables}
# Paths and addresses, and the flags that give a server tools.
_REACHING = re.compile(r"[/:~]|^--(rpc|tools|agent|mcp|ui.mcp|webui.mcp|hf|\w+-default|\w+-spec)|^-(ag|hf)")


def is_record(path: Path) -> bool:
    return (path / "record.json").is_file() or (path.suffix == ".json" and "record" in path.name)


def recipe_in(path: Path) -> dict[str, Any]:
    file = path / "record.json" if path.is_dir() else path
    try:
        with file.open("rb") as stream:
            record = json.loads(stream.read(_MAX_BYTES))
        recipe = _without_nulls(record["recipe"])
        # Ask for what the recorded run resolved, such as the commit of a hub branch.
        for step in (record["model"] or {}).get("lineage", [])[:1]:
            recipe["model"] |= {"revision": step["revision"]} if step["step"] == "download" else {}
        if record.get("source"):  # a pack is built again from its commit
            recipe.pop("artifact", None)
        elif "artifact" not in recipe and (record.get("build") or record.get("subject") in ("folder", "archive")):
            # Earlier releases kept --bin-dir out of the recipe.
            recipe["artifact"] = {"bin_dir": (record.get("build") or {}).get("bin_dir", "the binaries of that run")}
        known = [pin for pin in pins.all_shipped() if pin.commit == recipe["source"]["commit"]]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UsageError(f"{file}: not a record with a recipe", "Give the record of a run of a recipe.") from None
    patches = {"patches": recipe["source"].get("patches", [])}
    return recipe | ({"source": known[0].model_dump(mode="json", exclude_none=True) | patches} if known else {})


def _without_nulls(data: dict[str, Any]) -> dict[str, Any]:
    return {key: _without_nulls(v) if isinstance(v, dict) else v for key, v in data.items() if v is not None}


def check_repeatable(recipe: Recipe, given: list[KeyPath], trusted: bool) -> None:
    """Refuse a record's recipe that lacks a secret or is unsafe. The command line's keys, `given`, are trusted."""

    def theirs(keys: Iterator[str]) -> list[str]:
        return [key for key in keys if not any(f"{key}.".startswith(".".join(map(str, own)) + ".") for own in given)]

    if HIDDEN in recipe.model_dump_json():
        hint = f"Give the {HIDDEN} value with --set."
        raise UsageError("the record's recipe had a secret, which is not stored", hint)
    if not trusted and (risky := theirs(_able_to_run_code(recipe))):
        hint = "Read them in the record. If you trust it, add --trust-record to `verify` or `bisect`."
        hint += " Or name the binaries with --bin-dir." if "artifact.bin_dir" in risky else ""
        summary = f"the record's recipe sets {', '.join(risky)}, which can run programs or reach files and other hosts"
        raise UsageError(summary, hint)


def _able_to_run_code(recipe: Recipe) -> Iterator[str]:
    # A commit's CMake files are a program. Even llama.cpp's own URL serves the commits of any fork.
    if recipe.source.commit not in {pin.commit for pin in pins.all_shipped()}:
        yield "source"
    for name, value in recipe.build.options.items():
        yield from () if _PLAIN_OPTION.fullmatch(name) and _PLAIN_VALUE.fullmatch(value) else [f"build.options.{name}"]
    yield from (f"build.env.{name}" for name in recipe.build.env)
    for name, value in recipe.run.env.items():
        is_plain = (name in _DRIVER_VARIABLES or name.startswith("GGML_")) and _PLAIN_VALUE.fullmatch(value)
        yield from () if is_plain and "PATH" not in name else [f"run.env.{name}"]
    server = recipe.server
    artifact = recipe.artifact.model_dump(exclude={"sha256"}) if recipe.artifact else {}
    found = {
        **{f"artifact.{key}": value for key, value in artifact.items()},
        "compare.against": recipe.compare
        and recipe.compare.against
        and recipe.compare.against not in pins.all_shipped(),
        "source.patches": recipe.source.patches,
        "run.args": any(_REACHING.search(word.replace("_", "-")) for word in recipe.run.args),
        "bench.sweep": recipe.bench and any(name.startswith("env.") for name in recipe.bench.sweep),
        "server.args": server and any(_REACHING.search(word.replace("_", "-")) for word in server.args),
        "server.command": server and any(_REACHING.search(word.replace("_", "-")) for word in server.command),
        "server.host": server and not is_loopback(server.host),
        "server.client": server and server.client,
        "server.held_out.command": server and server.held_out and server.held_out.command,
    }
    yield from (key for key, risky in found.items() if risky)
