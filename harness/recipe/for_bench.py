"""Recipes for the commands that measure, which always have a `bench` section."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.recipe import pins, shipped
from harness.recipe.load import load_recipe
from harness.schema.recipe import Recipe
from harness.schema.settings import BenchSettings, Decode

BRIEF = BenchSettings(decode=Decode(tokens=64, depths=(0,)), repetitions=2)
"""Shorter measurements, for commands that start many processes."""


def load_for_measuring(
    name: str,
    *,
    server: bool | None = None,
    callers: int | None = None,
    defaults: BenchSettings | None = None,
    overrides: Sequence[str] = (),
    **flags: Any,
) -> Recipe:
    """Load a recipe with a `bench` section. `server` switches bench.server; `defaults` fill the keys not given."""
    if callers:
        counts = sorted({callers, *(2**power for power in range(callers.bit_length()))})
        overrides = [*overrides, f"bench.server.callers={counts}"]
    elif server:
        # Removing a missing key creates its section, without changing the recipe's own keys.
        overrides = [*overrides, "bench.server.on=null"]
    recipe = load_recipe(name, overrides=overrides, **flags)
    given = {key: getattr(recipe.bench, key) for key in recipe.bench.model_fields_set} if recipe.bench else {}
    bench = (defaults or BenchSettings()).model_copy(update=given | ({"server": None} if server is False else {}))
    if recipe.run.emulate:
        raise UsageError("an emulated CPU's speed means nothing", "Leave out run.emulate to measure.")
    return recipe.model_copy(update={"bench": bench})


def names_a_pin(name: str) -> bool:
    if name in shipped.by_name(shipped.LOCAL_RECIPES, shipped.RECIPES):
        return False
    with suppress(UsageError):
        return bool(pins.find(name, Path.cwd()))
    return False
