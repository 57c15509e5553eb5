"""Pin files, and how a pin's name is resolved."""

import re
from contextlib import suppress
from pathlib import Path

import yaml

from harness.errors import UsageError
from harness.recipe import shipped, validation, yaml_text
from harness.schema.recipe import Pin, Place
from harness.system import files


def is_url(place: str) -> bool:
    """Whether git takes the place for a URL: it has a scheme, or a colon before the first slash."""
    return bool(re.match(r"[^/]+:", place))


def absolute(path: str, base: Path) -> str:
    with suppress(RuntimeError):  # no such user
        path = str(Path(path).expanduser())
    return str((base / path).absolute())


def anchored(place: Place, base: Path) -> Place:
    return absolute(place, base) if isinstance(place, str) and not is_url(place) else place


def read(path: Path) -> Pin:
    document = yaml_text.read_file(path)
    pin, found = validation.validate(Pin, document.data)
    found += validation.duplicates(document)
    if found or pin is None:
        raise UsageError("\n".join(mistake.in_file(str(path), document) for mistake in found), "Fix the pin.")
    places = tuple(anchored(place, path.parent) for place in pin.from_)
    patches = tuple(absolute(each, path.parent) for each in pin.patches)
    return pin.model_copy(update={"from_": places, "patches": patches})


def write(pin: Pin, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    data = pin.model_dump(mode="json", exclude_none=True, exclude=None if pin.patches else {"patches"})
    files.write_text(path, yaml.safe_dump(data, sort_keys=False))


def find(name: str, base: Path) -> Pin:
    """Resolve a pin's name, its file, or a full commit hash."""
    if re.fullmatch("[0-9a-fA-F]{40}", name):
        pin = Pin(commit=name)
        return next((known for known in all_shipped() if known.commit == pin.commit), pin)
    if name.endswith((".yaml", ".yml")):
        return read(Path(absolute(name, base)))
    named = shipped.by_name(base / "pins", shipped.LOCAL_PINS, shipped.PINS)
    if name in named:
        return read(named[name])
    if re.fullmatch("[0-9a-fA-F]{7,39}", name):
        raise UsageError(f"{name!r} is a short hash; a pin needs all 40 digits", "Give the full commit hash.")
    hint = "`llama-harness pin REF` writes a new pin."
    raise UsageError(f"no pin is named {name!r}; {validation.nearest(name, named)}", hint)


def all_shipped() -> list[Pin]:
    return [read(path) for path in shipped.by_name(shipped.PINS).values()]
