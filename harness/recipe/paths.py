"""Expand a recipe's short forms, and make its relative paths absolute."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.recipe.pins import absolute
from harness.schema.recipe import CANARY, NO_PROJECTOR

_HUB = "hf:"


def model_from(text: str) -> dict[str, str]:
    """Expand a path, or hf:REPO[@REVISION][/FILE.gguf], to the keys of `model`."""
    if not text.startswith(_HUB):
        return {"path": text}
    name = text.removeprefix(_HUB).removeprefix("//")
    *parts, file = name.split("/", 2) if name.lower().endswith(".gguf") and name.count("/") > 1 else (name, "")
    repository, _, revision = "/".join(parts).partition("@")
    return {"hf": repository} | {key: value for key, value in (("revision", revision), ("file", file)) if value}


def with_other_model(model: Any, other: str) -> dict[str, Any]:
    """Apply --model to the recipe's `model`. A GGUF is checked against the weights that the recipe named."""
    model = model if isinstance(model, dict) else {}
    kept = {key: value for key, value in model.items() if key not in ("path", "hf", "revision", "file")}
    if not _is_gguf(other):
        dropped = ("original", "quantize", "imatrix") if other == CANARY else ("original",)
        return {key: value for key, value in kept.items() if key not in dropped} | model_from(other)
    if model.get("hf") and not (model.get("file") or _is_gguf(f"{_HUB}{model['hf']}")):
        kept.setdefault("original", f"{_HUB}{model['hf']}@{model.get('revision') or 'main'}")
    elif isinstance(path := model.get("path"), str) and (Path(path).suffix.lower() != ".gguf" and _is_weights(path)):
        kept.setdefault("original", path)
    return kept | model_from(other)


def _is_gguf(name: str) -> bool:
    """Whether a name is of a GGUF file or repository. By convention, such a repository has GGUF in its name."""
    return name.lower().endswith(".gguf") or (name.startswith(_HUB) and "gguf" in name.lower())


def _is_weights(path: str) -> bool:
    return os.path.isdir(path) or (os.path.isfile(path) and ".t" in Path(path).name.lower())  # noqa: PTH112, PTH113


def anchor_model(data: dict[str, Any], base: Path) -> None:
    if isinstance(data.get("model"), str):
        data["model"] = {"path": data["model"]}
    if not isinstance(model := data.get("model"), dict):
        return
    if isinstance(path := model.get("path"), str) and path.startswith(_HUB):
        model |= model_from(model.pop("path"))
    if model.get("hf"):
        model.setdefault("path", None)
    for key in ("path", "original", "imatrix"):
        _anchor_file(model, key, base)
    for key in ("projector", "draft"):
        if model.get(key) is not None:
            model[key] = _extra(model[key], base)
    for key in ("adapters", "control_vectors"):
        if given := model.pop(key, None):
            model[key] = [_extra(each, base) for each in (given if isinstance(given, list) else [given])]


def _extra(given: Any, base: Path) -> Any:
    extra = {"path": given} if isinstance(given, str) else given
    if isinstance(extra, dict) and extra.get("path") != NO_PROJECTOR:
        _anchor_file(extra, "path", base)
    return extra


def _anchor_file(section: dict[str, Any], key: str, base: Path) -> None:
    if section.get(key) != CANARY and not str(section.get(key)).startswith(_HUB):
        _anchor(section, key, base)


def anchor_artifact(data: dict[str, Any], base: Path) -> None:
    if not isinstance(artifact := data.get("artifact"), dict):
        return
    if isinstance(paths := artifact.get("bin_dir"), list):
        paths = [absolute(each, base) if each and isinstance(each, str) else each for each in paths]
        artifact["bin_dir"] = paths[0] if len(paths) == 1 else paths
    _anchor(artifact, "bin_dir", base)
    _anchor(artifact, "wheel", base)
    if "/" in str(python := artifact.get("python")) or os.path.isdir(base / str(python)):  # noqa: PTH112
        _anchor(artifact, "python", base)  # any other name is looked for on the PATH
    if isinstance(digest := artifact.get("sha256"), str):
        artifact["sha256"] = digest.removeprefix("sha256:")


def anchor_server(data: dict[str, Any], base: Path) -> None:
    if "server" in data and data["server"] is None:
        data["server"] = {}
    if not isinstance(server := data.get("server"), dict):
        return
    _anchor(server, "template", base)
    _anchor_command(server, "client", base)
    if isinstance(held_out := server.get("held_out"), dict):
        _anchor(held_out, "path", base)
        _anchor_command(held_out, "command", base)
        if held_out.get("command"):
            held_out.setdefault("match", "command")


def anchor_bench(data: dict[str, Any], base: Path) -> None:
    if "bench" in data and data["bench"] is None:
        data["bench"] = {}
    if isinstance(bench := data.get("bench"), dict):
        _anchor(bench, "text", base)
        if "server" in bench and bench["server"] is None:
            bench["server"] = {}


def _anchor(section: dict[str, Any], key: str, base: Path) -> None:
    if isinstance(path := section.get(key), str) and path:
        section[key] = absolute(path, base)


def _anchor_command(section: dict[str, Any], key: str, base: Path) -> None:
    """Make each word of a command absolute if it names a file in `base`."""
    if isinstance(section.get(key), str):
        with suppress(ValueError):  # an unclosed quote, which validation reports
            section[key] = shlex.split(section[key])
    if isinstance(words := section.get(key), list):
        section[key] = [absolute(word, base) if _names_file(word, base) else word for word in words]


def _names_file(word: object, base: Path) -> bool:
    # Unlike Path.is_file, this takes a word too long for a file name.
    return isinstance(word, str) and ("." in word or "/" in word) and os.path.isfile(base / word)  # noqa: PTH113
