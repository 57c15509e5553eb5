"""The files that are loaded beside a model, as a recipe's keys or llama.cpp's own arguments name them."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from harness.schema.model import Role
from harness.schema.recipe import NO_PROJECTOR, ExtraSettings, ModelSettings

_FLAGS: dict[str, Role] = {
    **dict.fromkeys(("-mm", "--mmproj"), "projector"),
    **dict.fromkeys(("-md", "--model-draft", "--spec-draft-model"), "draft"),
    **dict.fromkeys(("--lora", "--lora-scaled"), "adapter"),
    **dict.fromkeys(("--control-vector", "--control-vector-scaled"), "control vector"),
}
_VARIABLES: dict[str, Role] = {
    "LLAMA_ARG_MMPROJ": "projector",
    **dict.fromkeys(("LLAMA_ARG_MODEL_DRAFT", "LLAMA_ARG_SPEC_DRAFT_MODEL"), "draft"),
}


class Named(NamedTuple):
    role: Role
    path: str
    scale: float | None = None


def by_key(model: ModelSettings) -> Iterator[tuple[str, Role, ExtraSettings]]:
    """Yield each file's dotted key under `model`, its role and its settings."""
    if model.projector and model.projector.path != NO_PROJECTOR:
        yield "projector", "projector", model.projector
    if model.draft:
        yield "draft", "draft", model.draft
    yield from ((f"adapters.{n}", "adapter", each) for n, each in enumerate(model.adapters))
    yield from ((f"control_vectors.{n}", "control vector", each) for n, each in enumerate(model.control_vectors))


def in_arguments(args: Sequence[str], env: Mapping[str, str]) -> list[Named]:
    found = [Named(role, env[name]) for name, role in _VARIABLES.items() if env.get(name)]
    for (word, value), following in zip(pairwise(args), (*args[2:], ""), strict=False):
        role = _FLAGS.get(flag := word.replace("_", "-"))
        if role in ("projector", "draft"):  # the last one counts
            found = [*(each for each in found if each.role != role), Named(role, value)]
        elif role:
            items = next(csv.reader(value.splitlines()), [])
            found += [
                _scaled(role, item, following) if flag.endswith("-scaled") else Named(role, item, 1) for item in items
            ]
    return found


def _scaled(role: Role, item: str, following: str) -> Named:
    """Today's form is FILE:SCALE. Older builds take the scale as a second argument."""
    path, _, scale = item.rpartition(":")
    for name, number in ((path, scale), (item, following)):
        with suppress(ValueError):
            if name:
                return Named(role, name, float(number))
    return Named(role, item)
