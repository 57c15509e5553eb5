"""The files that are loaded beside a model, as a recipe's keys or llama.cpp's own arguments name them."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from harness.llama_flags import ADAPTER, CONTROL_VECTOR, DRAFT, PROJECTOR
from harness.schema.model import Role
from harness.schema.recipe import NO_PROJECTOR, ExtraSettings, ModelSettings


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
    found = [Named("projector", path) for path in PROJECTOR.values(args, env)[-1:] if path]
    found += [Named("draft", path) for path in DRAFT.values(args, env)[-1:] if path]
    for (word, value), following in zip(pairwise(args), (*args[2:], ""), strict=False):
        if ADAPTER.has(word) or CONTROL_VECTOR.has(word):
            role: Role = "adapter" if ADAPTER.has(word) else "control vector"
            for item in next(csv.reader(value.splitlines()), []):
                found.append(_scaled(role, item, following) if word.endswith("scaled") else Named(role, item, 1))
    return found


def _scaled(role: Role, item: str, following: str) -> Named:
    """Today's form is FILE:SCALE. Older builds take the scale as a second argument."""
    path, _, scale = item.rpartition(":")
    for name, number in ((path, scale), (item, following)):
        with suppress(ValueError):
            if name:
                return Named(role, name, float(number))
    return Named(role, item)
