"""What a command takes in place of a plain recipe: one with a `bench` or a `server` section, or expectations alone."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.backends import BACKENDS
from harness.errors import UsageError
from harness.parsers.command_line import is_router
from harness.parsers.device_names import ONLY_IN_LOGS
from harness.recipe import pins, shipped, validation
from harness.recipe.load import StrPath, load_recipe, parse_override
from harness.recipe.yaml_text import KeyPath
from harness.schema.recipe import PORTABILITY_KEYS, Expectations, Recipe
from harness.schema.settings import BenchSettings, Decode, ServerSettings
from harness.system.installation import page

BRIEF = BenchSettings(decode=Decode(tokens=64, depths=(0,)), repetitions=2)
"""Shorter measurements, for commands that start many processes."""

_NOT_OF_PLACEMENT = ("reply", "tools", "min_acceptance", *PORTABILITY_KEYS)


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
    if recipe.run.emulate:
        raise UsageError("an emulated CPU's speed means nothing", "Leave out run.emulate to measure.")
    if is_router(recipe):
        raise UsageError("a router cannot be measured or compared", "Give the command line of one of its models.")
    return with_bench(recipe, defaults or BenchSettings(), server is False)


def with_bench(recipe: Recipe, defaults: BenchSettings, without_server: bool = False) -> Recipe:
    given = {key: getattr(recipe.bench, key) for key in recipe.bench.model_fields_set} if recipe.bench else {}
    bench = defaults.model_copy(update=given | ({"server": None} if without_server else {}))
    return recipe.model_copy(update={"bench": bench})


def names_a_pin(name: str) -> bool:
    if name in shipped.by_name(shipped.LOCAL_RECIPES, shipped.RECIPES):
        return False
    with suppress(UsageError):
        return bool(pins.find(name, Path.cwd()))
    return False


def load_expectations(offload: str | None, backend: str | None, overrides: Iterable[str]) -> Expectations | None:
    """Return the expectations that the flags give, or `None` if they give none."""
    if backend is not None and backend not in (known := (*BACKENDS, *ONLY_IN_LOGS)):
        raise UsageError(f"no backend is named {backend!r}", validation.nearest(backend, known))
    data = {"offload": offload} if offload else {}
    for override in overrides:
        key, value = parse_override(override)
        if len(key) != 2 or key[0] != "expect" or key[1] in _NOT_OF_PLACEMENT:
            hint = "Set a key such as expect.device."
            raise UsageError(f"--set {override}: that is no expectation of placement", hint)
        data[str(key[1])] = value
    expectations, found = validation.validate(Expectations, data)
    if found:
        hint = f"The keys are listed in {page('reference/recipes.md')}"
        raise UsageError("\n".join(each.describe("--set expect") for each in found), hint)
    return expectations if data or backend else None


def load_recipe_for_server(
    name: StrPath | Mapping[str, Any] | None,
    model: str | None,
    pin: str | None,
    overrides: Sequence[str],
    check_placement: bool = True,
) -> tuple[Recipe, Expectations]:
    """Return the settings for checking a server. Without a recipe, only what the overrides name is expected."""
    keys = [key for override in overrides for key in _keys(*parse_override(override))]
    wants_device = any(key[:1] == ("expect",) and not set(key) & set(_NOT_OF_PLACEMENT) for key in keys)
    if not check_placement and (wants_device or ("backend",) in keys):
        raise UsageError("--no-placement contradicts an expectation of placement", "Leave one of them out.")
    if name is None and any(key[0] in ("backend", "source") for key in keys):
        raise UsageError("--set backend and --set source need --recipe", "Give --recipe, such as cuda, or --pin.")
    # Only a backend with devices accepts every expectation. The build is used only for quantizing.
    base = name or ("vulkan" if wants_device else "cpu")
    recipe = load_recipe(base, model=model, pin=pin, overrides=overrides)
    expect = recipe.expect
    if recipe.artifact is None and any(set(key) & set(PORTABILITY_KEYS) for key in keys):
        raise UsageError("limits on what the binaries need apply only to an artifact", "Add --bin-dir or --wheel.")
    if name is None:
        recipe = recipe.model_copy(update={"name": "check-server", "backend": "cpu"})
        offload = expect.offload if ("expect", "offload") in keys else None
        software_device = expect.software_device or not wants_device
        expect = expect.model_copy(update={"offload": offload, "software_device": software_device})
    return recipe.model_copy(update={"server": recipe.server or ServerSettings()}), expect


def _keys(key: KeyPath, value: object) -> list[KeyPath]:
    """Return the keys that an override sets, whether it is written `a.b=c` or `a={b: c}`."""
    if isinstance(value, dict):
        return [each for name, inner in value.items() for each in _keys((*key, name), inner)]
    return [] if value is None else [key]
