"""Whether a record is about a cell, and whether it is the attempt that the cell asks for."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

from harness.backends import BACKENDS
from harness.recipe.cells import Cell
from harness.records.diff import flattened
from harness.redaction import Secrets
from harness.schema.recipe import CANARY, Recipe
from harness.schema.record import Record

HashOf = Callable[[Path], str | None]
"""The hash of a file on this host, or None if there is none."""

# These change neither the binaries nor what a pass means. The model and the set are held to their hashes.
_IMMATERIAL = ("name", "format", "source.", "build.jobs", "build.timeout", "build.probe", "run.timeout", "server.port")
_PATHS = ("model.path", "model.original", "server.held_out.path", "server.template", "bench.text")
_COMMANDS = ("server.client", "server.held_out.command")
_WITNESS = ("off", "on", "required")
_ADDS_A_DEMAND = (
    "expect.device",
    "expect.reply",
    "expect.min_",
    "witnesses.backend_ops",
    "model.sha256",
    "model.tokenizer_",
    "model.chat_",
)
_ARCHITECTURES = {f"build.options.{name}" for backend in BACKENDS.values() for name in backend.architecture_options}


def is_about(record: Record, cell: Cell) -> bool:
    recipe = record.recipe
    if recipe is None or record.kind not in ("verify", "build") or (record.cell and record.cell.name) != cell.name:
        return False
    if (recipe.backend, recipe.source.commit) != (cell.recipe.backend, cell.recipe.source.commit):
        return False
    return recipe.name == cell.recipe.name or not any(_other_settings(recipe, cell.recipe))


def objections(record: Record, cell: Cell, hash_of: HashOf) -> Iterator[str]:
    """Why it says nothing about the cell, for better or worse."""
    assert record.recipe
    if record.kind == "build":
        yield "it is of a build alone"
    if record.exit_code == 3:
        yield "its host lacked a prerequisite"
    if record.build and record.source is None:
        yield "its binaries are of unknown source"
    yield from _other_settings(record.recipe, cell.recipe)
    if record.verdict == "pass":
        if record.source and record.source.commit != cell.recipe.source.commit:
            yield "its binaries are of another commit"
        if not cell.recipe.expect.software_device and any(each.software for each in record.offload.devices):
            yield "it ran on a software device"
        yield from _other_model(record, cell.recipe, hash_of)
        yield from _other_inputs(record, cell.recipe, hash_of)


def _other_settings(theirs: Recipe, ours: Recipe) -> Iterator[str]:
    found, wanted = (_settings(recipe) for recipe in (theirs, ours))
    for key in dict.fromkeys([*wanted, *found]):
        has, wants = found.get(key), wanted.get(key)
        section = key.partition(".")[0]
        adds_a_stage = section in ("server", "bench") and getattr(ours, section) is None
        renamed = key == "model.path" and ours.model.sha256 and has != CANARY
        if has == wants or key.startswith(_IMMATERIAL) or adds_a_stage or renamed or _is_stricter(key, has, wants):
            continue
        if key == "expect.software_device":
            yield "it allows a software device"
        else:
            kind = "a weakened expectation" if section in ("expect", "witnesses") else "another recipe"
            yield f"it has {kind}: {key} is {found.get(key, 'unset')}, not {wanted.get(key, 'unset')}"


def _settings(recipe: Recipe) -> dict[str, Any]:
    """Folders differ from host to host, and a record has no secrets."""
    settings = flattened(Secrets(()).hide_in(recipe.model_dump(mode="json")))
    for key in settings.keys() & _PATHS:
        settings[key] = settings[key] if settings[key].startswith("hf:") else PurePath(settings[key]).name
    for key in settings.keys() & _COMMANDS:
        settings[key] = [PurePath(word).name for word in settings[key]]
    return settings


def _is_stricter(key: str, has: Any, wants: Any) -> bool:
    if wants is None:
        return key.startswith(_ADDS_A_DEMAND) or key in _ARCHITECTURES
    if key.startswith("witnesses.") and wants in _WITNESS:
        return _WITNESS.index(has) > _WITNESS.index(wants)
    if key == "witnesses.tolerance":
        return bool(has < wants)
    if key == "witnesses.backend_ops":
        return set(has or ()) >= set(wants) or "all" in (has or ())
    if key in ("expect.min_layers", "expect.min_devices"):
        return has is not None and has > wants
    return key in ("expect.software_device", "expect.host_kv_cache") and not has


def _other_model(record: Record, recipe: Recipe, hash_of: HashOf) -> Iterator[str]:
    """A name proves nothing: a new fine-tune usually has its predecessor's."""
    model, settings = record.model, recipe.model
    if settings.hf and not (settings.sha256 or re.fullmatch("[0-9a-f]{40}", settings.revision or "")):
        yield f"{settings.hf} can change: give the recipe a commit as model.revision, or model.sha256"
    if model and not settings.sha256 and settings.path not in (None, CANARY):
        path = Path(settings.path or "")
        used = (
            model.lineage[0].inputs
            if model.lineage
            else {each.filename: each.sha256 for each in (model.shards or [model])}
        )
        folders = (path, path / "model") if path.is_dir() else (path.parent,)
        here = {name: next(filter(None, (hash_of(folder / name) for folder in folders)), None) for name in used}
        if not any(here.values()):
            yield f"{path.name} is not on this host, and the recipe has no model.sha256 to hold it to"
        elif here != used:
            yield f"it ran another {path.name} than the one here"


def _other_inputs(record: Record, recipe: Recipe, hash_of: HashOf) -> Iterator[str]:
    """Adapters, scripts and the held-out set, as far as this host has them."""
    server, client = record.server, record.server and record.server.client
    for name, digest in ((record.run.inputs if record.run else {}) | (server.adapters if server else {})).items():
        if PurePath(name).is_absolute() and hash_of(Path(name)) not in (None, digest):
            yield f"it ran another {PurePath(name).name} than the one here"
    scripts = {PurePath(name).name: digest for name, digest in client.files.items()} if client else {}
    for path in map(Path, recipe.server.client if recipe.server else ()):
        if path.is_absolute() and path.name in scripts and hash_of(path) not in (None, scripts[path.name]):
            yield f"it ran another {path.name} than the one here"
    held_out, scored = recipe.server and recipe.server.held_out, record.server and record.server.held_out
    if held_out and scored and hash_of(Path(held_out.path)) not in (None, scored.sha256):
        yield "it was scored on another set than the one here"
