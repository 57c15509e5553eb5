"""Load a recipe by name or path, and apply the command line's overrides."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.recipe import command, from_record, paths, pins, rules, shipped, validation, yaml_text
from harness.recipe.validation import Mistake
from harness.recipe.yaml_text import KeyPath
from harness.schema.recipe import ArtifactSettings, Recipe
from harness.system.installation import page

StrPath = str | os.PathLike[str]

_SECTIONS = (
    *("build", "model", "run", "expect", "witnesses", "options", "env", "args", "held_out", "client"),
    *("prefill", "decode", "sweep", "references", "artifact", "patches", "targets", "backends", "compare"),
)
_COMMAND = ("server", "command")
_ANY_PIN = {"commit": "0" * 40}


def load_recipe(
    recipe: StrPath | Mapping[str, Any] = "cpu",
    *,
    model: StrPath | None = None,
    pin: str | None = None,
    source: StrPath | None = None,
    overrides: Iterable[str] = (),
    deep: bool = False,
    trust_record: bool = False,
    base: StrPath = ".",
) -> Recipe:
    """Read a recipe by name or path, or from a record or a dictionary. The keywords are --model, --pin, --source,
    --set, --deep and --trust-record. Relative paths among them start from `base`.

    Raises `UsageError`, which lists every mistake.
    """
    if isinstance(recipe, Mapping):
        path, is_record, document = Path(base, "recipe").absolute(), False, _as_document(recipe)
    else:
        is_record = from_record.is_record(path := _locate(os.fspath(recipe), Path(base)))
        document = yaml_text.Document(from_record.recipe_in(path)) if is_record else yaml_text.read_file(path)
    if not isinstance(document.data, dict):
        raise UsageError(f"{path}: not a recipe", "A recipe is a mapping with at least `source` and `backend`.")
    data = {"name": path.stem, **_without_empty_sections(document.data)}
    found = list(validation.duplicates(document))

    flagged: dict[KeyPath, str] = {}
    if data.get("artifact"):  # the pin then only supplies the converter
        data.setdefault("source", "default")
    parsed = list(map(parse_override, overrides))
    if isinstance(data.get("server"), dict) and _COMMAND in dict(parsed):
        data["server"].pop("command", None)  # with the model and the variables that it would give
    _expand(data, path.parent, found)
    for key, value, flag in _changes(data, model, pin, source, parsed):
        flagged[key] = flag
        found = [mistake for mistake in found if mistake.line or mistake.key[: len(key)] != key]
        _assign(data, key, value)
        _expand(data, Path(base).absolute(), found)

    valid, invalid = validation.validate(Recipe, data)
    found += invalid
    # The valid keys are still checked, so that every mistake is reported at once.
    if rest := valid or validation.validate(Recipe, {**data, "source": _ANY_PIN})[0]:
        found += rules.contradictions(rest)
    if found or valid is None:
        lines = (_place(mistake, flagged, path, document) for mistake in found)
        raise UsageError("\n".join(lines), f"Fix the recipe. Every key is listed in {page('reference/recipes.md')}")
    if is_record:
        from_record.check_repeatable(valid, list(flagged), trust_record)
    return _resolved(valid, deep)


def _as_document(recipe: Mapping[str, Any]) -> yaml_text.Document:
    """A dictionary is read as its file would be. It has no lines to name."""
    try:
        text = json.dumps(dict(recipe), ensure_ascii=False, default=os.fspath)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"the recipe is not plain data: {error}", "Use text, numbers, paths, lists and dicts."
        ) from None
    return yaml_text.Document(yaml_text.parse(text, "recipe").data)


def artifact_overrides(**flags: StrPath | Sequence[StrPath] | None) -> list[str]:
    """Return --bin-dir, --image, --wheel and --python as overrides. Any of them replaces what the recipe names."""
    values = {key: flags.get(key) for key in ("bin_dir", "image", "wheel", "python")}
    texts = {key: json.dumps(value or None, ensure_ascii=False, default=os.fspath) for key, value in values.items()}
    return [f"artifact.{key}={text}" for key, text in texts.items()] if any(values.values()) else []


def with_bin_dir(recipe: Recipe, bin_dir: StrPath | Sequence[StrPath]) -> Recipe:
    data = {"bin_dir": json.loads(json.dumps(bin_dir, default=os.fspath))}
    paths.anchor_artifact({"artifact": data}, Path.cwd())
    kept = recipe.artifact.model_dump(include={"sha256"}) if recipe.artifact else {}
    return recipe.model_copy(update={"artifact": ArtifactSettings(**data, **kept)})


def _resolved(recipe: Recipe, deep: bool) -> Recipe:
    deepened = ("operations", "arithmetic") if deep else ()
    added = {name: "on" for name in deepened if getattr(recipe.witnesses, name) != "required"}
    expect = recipe.expect.model_copy(update={"offload": recipe.expected_offload})
    return recipe.model_copy(update={"expect": expect, "witnesses": recipe.witnesses.model_copy(update=added)})


def _locate(name: str, base: Path) -> Path:
    named = shipped.by_name(shipped.LOCAL_RECIPES, shipped.RECIPES)
    if name.lower() in named or name in named:
        return named.get(name) or named[name.lower()]
    path = base / name
    if path.suffix.lower() == ".gguf":
        raise UsageError(f"{name} is a model, not a recipe", f"Write: llama-harness verify cpu --model {name}")
    if path.exists() or path.suffix in {".yaml", ".yml"} or os.sep in name:
        return path
    hint = "Give a shipped name or a YAML file."
    raise UsageError(f"no recipe is named {name!r}; {validation.nearest(name, named)}", hint)


def _without_empty_sections(data: dict[str, Any]) -> dict[str, Any]:
    """Drop empty sections: one whose lines are all commented out means the defaults."""
    kept = {key: value for key, value in data.items() if not (value is None and key in _SECTIONS)}
    nested = (key for key in ("build", "run", "server", "bench") if isinstance(kept.get(key), dict))
    return kept | {key: _without_empty_sections(kept[key]) for key in nested}


def _changes(
    data: dict[str, Any],
    model: StrPath | None,
    pin: str | None,
    source: StrPath | None,
    parsed: list[tuple[KeyPath, Any]],
) -> Iterable[tuple[KeyPath, Any, str]]:
    if pin is not None:
        patches = own.get("patches") if isinstance(own := data.get("source"), dict) else None
        yield ("source",), {"pin": pin, "patches": patches} if patches else pin, "--pin"
    if source is not None:
        yield ("source", "from"), [os.fspath(source)], "--source"
    # A command line comes first, so that --model replaces its model.
    yield from ((key, value, "the command line") for key, value in dict(parsed).items() if key == _COMMAND)
    if model is not None:
        yield ("model",), paths.with_other_model(data.get("model"), os.fspath(model)), "--model"
    yield from ((key, value, "--set") for key, value in parsed if key != _COMMAND)


def parse_override(override: str) -> tuple[KeyPath, Any]:
    key, equals, text = override.partition("=")
    parts = tuple(key.strip().split("."))
    if not equals or not all(parts):
        raise UsageError(f"--set {override}: not KEY=VALUE", "Write it like --set run.tokens=32.")
    value = yaml_text.parse(text, f"--set {key}")
    if value.duplicates:
        raise UsageError(next(validation.duplicates(value)).describe(f"--set {key}"), "Give each key once.")
    # In a flag, ` #` starts no comment.
    is_plain = isinstance(value.data, str) and text.strip()[0] not in "'\"|>"
    as_typed = not text or text.lstrip().startswith("#") or (is_plain and " #" in text)
    return parts, text.strip() if as_typed else value.data


def _assign(data: dict[str, Any], key: KeyPath, value: Any) -> None:
    """Set a dotted key. `None` removes the key, which restores its default."""
    *parents, name = map(str, key)
    for parent in parents:
        if not isinstance(data.get(parent), dict):
            data[parent] = {}
        data = data[parent]
    if value is None:
        data.pop(name, None)
    else:
        data[name] = value


def _expand(data: dict[str, Any], base: Path, found: list[Mistake]) -> None:
    """Expand the short forms, and make relative paths absolute."""
    _expand_pin(data, ("source",), base, found)
    if isinstance(data.get("compare"), dict):
        _expand_pin(data["compare"], ("compare", "against"), base, found)
    found += command.expand(data, base)
    paths.anchor_artifact(data, base)
    paths.anchor_model(data, base)
    paths.anchor_server(data, base)
    paths.anchor_bench(data, base)


def _expand_pin(section: dict[str, Any], key: tuple[str, ...], base: Path, found: list[Mistake]) -> None:
    given = section.get(key[-1])
    if isinstance(name := given.get("pin") if isinstance(given, dict) else given, str):
        beside = {each: value for each, value in given.items() if each != "pin"} if isinstance(given, dict) else {}
        try:
            section[key[-1]] = pins.find(name, base).model_dump(mode="json", exclude_none=True) | beside
        except UsageError as error:
            found.append(Mistake(key, error.summary))
            section[key[-1]] = dict(_ANY_PIN)
    if isinstance(pin := section.get(key[-1]), dict):
        for each, anchor in (("from", pins.anchored), ("patches", pins.absolute)):
            if listed := pin.get(each):
                paths = listed if isinstance(listed, list) else [listed]
                pin[each] = [anchor(path, base) if path and isinstance(path, str) else path for path in paths]


def _place(mistake: Mistake, flagged: dict[KeyPath, str], path: Path, document: yaml_text.Document) -> str:
    for key, flag in reversed(flagged.items()):
        is_above = key[: len(mistake.key)] == mistake.key and mistake.key not in document.lines
        if (mistake.key[: len(key)] == key or is_above) and not mistake.line:
            return mistake.describe(flag)
    return mistake.in_file(str(path), document)
