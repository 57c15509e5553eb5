"""From a matrix file to its cells, each with a stable id and a resolved recipe."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from harness.backends import BACKENDS
from harness.errors import UsageError
from harness.recipe import pins, shipped, validation, yaml_text
from harness.recipe.load import load_recipe
from harness.schema.matrix import Extra, Matrix, Selector, Traits
from harness.schema.recipe import Recipe

MAX_CELLS = 256  # the most jobs in one of GitHub's matrices
_HINT = "Mend the matrix; docs/nightly.md lists every key."


class _Place(NamedTuple):
    recipe: str
    pin: str | None
    model: str | None
    extra: Extra | None
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cell:
    id: str
    name: str | None
    recipe: Recipe
    traits: Traits

    @property
    def needs_gpu(self) -> bool:
        return self.recipe.backend != "cpu" and not self.recipe.expect.software_device


@dataclass(frozen=True)
class MatrixFile:
    path: Path
    matrix: Matrix
    pin: str | None
    """With --pin, the one pin that takes the place of the file's pins and branches."""
    source: str | None
    aliases: tuple[str, ...] = ()
    """The file's own names for the commit of --pin. What it says of them still holds."""

    @property
    def branches(self) -> tuple[str, ...]:
        return () if self.pin else self.matrix.branches


def read_matrix(name: str | None, pin: str | None = None, source: str | None = None) -> MatrixFile:
    named = shipped.by_name(shipped.LOCAL_RECIPES / "matrices", shipped.RECIPES / "matrices")
    path = named.get(name or "default") or Path(name or "")
    document = yaml_text.read_file(path)
    data = document.data
    given = {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data
    matrix, found = validation.validate(Matrix, given)
    found += validation.duplicates(document)
    if found or matrix is None:
        raise UsageError("\n".join(mistake.in_file(str(path), document) for mistake in found), _HINT)
    place = pins.anchored(source, Path.cwd()) if source else matrix.source and pins.anchored(matrix.source, path.parent)
    if pin and pin.endswith((".yaml", ".yml")):
        pin = pins.absolute(pin, Path.cwd())
    return MatrixFile(path, matrix, pin, str(place) if place else None, _aliases(matrix, pin, path.parent))


def _aliases(matrix: Matrix, pin: str | None, base: Path) -> tuple[str, ...]:
    names = (*matrix.pins, *(name for extra in matrix.include for name in extra.pin if name not in matrix.branches))
    return tuple(name for name in names if pin and pins.find(name, base).commit == pins.find(pin, base).commit)


def rules_for_other_pins(file: MatrixFile) -> list[int]:
    """The numbers of the rules that --pin leaves without a cell."""
    places = list(islice(_places(file), MAX_CELLS)) if file.pin else []
    rules = enumerate(file.matrix.rules)
    return [index for index, rule in rules if places and not any(_matches(rule, place) for place in places)]


def cells_of(file: MatrixFile, commits: Mapping[str, str]) -> list[Cell]:
    """`commits` has the commit of each branch."""
    matrix = file.matrix
    places = list(islice(_places(file), MAX_CELLS + 1))
    if not 0 < len(places) <= MAX_CELLS:
        raise UsageError(f"{file.path}: a matrix needs 1 to {MAX_CELLS} cells", _HINT)
    unpinned = replace(file, pin=None, aliases=())
    everything = [*places, *islice(_places(unpinned), MAX_CELLS), *_crossed(unpinned, matrix.recipes, None)]
    # A misspelt rule would leave a cell on the wrong machine, or with a weaker recipe.
    for key, selectors in (("exclude", matrix.exclude), ("rules", matrix.rules)):
        for index, selector in enumerate(selectors):
            if not any(_matches(selector, place) for place in everything):
                raise UsageError(f"{file.path}: {key}.{index} matches no cell", _HINT)
    cells = [_cell(file, place, commits) for place in (_one_for_each_id(places) if file.pin else places)]
    if twice := [name for name, count in Counter(cell.id for cell in cells).items() if count > 1]:
        raise UsageError(f"{file.path}: two cells have the id {twice[0]}", "Exclude one, or include it with a `name`.")
    return cells


def select(
    cells: Sequence[Cell], patterns: Sequence[str], keep: Callable[[Cell], bool] = lambda cell: True
) -> list[Cell]:
    wanted = _words(patterns)
    for pattern in wanted:
        if not any(is_named(cell, pattern) for cell in cells):
            advice = validation.nearest(pattern, [cell.id for cell in cells])
            raise UsageError(
                f"--only {pattern} selects no cell; {advice}", "`llama-harness matrix --list` has the ids."
            )
    if chosen := [cell for cell in cells if (not wanted or any(is_named(cell, p) for p in wanted)) and keep(cell)]:
        return chosen
    raise UsageError("the selection is empty: none of these cells has failed", "Leave out --failed, or check --logs.")


def _words(patterns: Sequence[str]) -> list[str]:
    return [word.strip() for pattern in patterns for word in pattern.split(",")]


def is_named(cell: Cell, pattern: str) -> bool:
    """By its id, a pattern for that, its recipe's name, or its own."""
    names = (cell.id, cell.id.partition("@")[0], cell.name)
    return any(fnmatchcase(name.lower(), pattern.lower()) for name in names if name)


def is_claimed(cell: Cell, patterns: Sequence[str]) -> bool:
    """Whether --only gives its very id or name, and so says that this host is its machine."""
    return any(name.lower() == word.lower() for name in (cell.id, cell.name) if name for word in _words(patterns))


def _places(file: MatrixFile) -> Iterator[_Place]:
    matrix = file.matrix
    for place in _crossed(file, matrix.recipes, None):
        if not any(_matches(selector, place) for selector in matrix.exclude):
            yield place
    for index, extra in enumerate(matrix.include):
        if not extra.recipe:
            raise UsageError(f"{file.path}: include.{index} names no recipe", "To change existing cells, use `rules`.")
        yield from _crossed(file, extra.recipe, extra)


def _one_for_each_id(places: Sequence[_Place]) -> list[_Place]:
    """Under --pin, an include for one pin can get the id of another cell. The one most meant for this commit stays."""

    def rank(place: _Place) -> int:
        own = place.extra.pin if place.extra else ()
        return 1 if not own else 0 if {place.pin, *place.aliases}.isdisjoint(own) else 2

    by_id = {(each.recipe, each.model, each.extra and each.extra.name): each for each in sorted(places, key=rank)}
    return [place for place in places if place in by_id.values()]


def _crossed(file: MatrixFile, recipes: Sequence[str], extra: Extra | None) -> Iterator[_Place]:
    matrix = file.matrix
    versions = (file.pin,) if file.pin else (extra and extra.pin) or (*matrix.pins, *matrix.branches) or (None,)
    models = (extra and extra.model) or matrix.models or (None,)
    return (_Place(*each, extra, file.aliases) for each in islice(product(recipes, versions, models), 100 * MAX_CELLS))


def _matches(selector: Selector, place: _Place) -> bool:
    def holds(patterns: Sequence[str], name: str | None) -> bool:
        names = (name or "", _short(name or ""))
        return not patterns or any(fnmatchcase(each.lower(), p.lower()) for each in names for p in patterns)

    has_pin = any(holds(selector.pin, name) for name in (place.pin, *place.aliases))
    return has_pin and holds(selector.recipe, place.recipe) and holds(selector.model, place.model)


def _short(name: str) -> str:
    plain = re.sub(r"\.(ya?ml|gguf|tar)$", "", name.rstrip("/").rpartition("/")[2] if "." in name else name)
    return plain[:12] if re.fullmatch("[0-9a-fA-F]{40}", plain) else re.sub(r"[^A-Za-z0-9._-]+", "-", plain).strip("-")


def _cell(file: MatrixFile, place: _Place, commits: Mapping[str, str]) -> Cell:
    sources: list[Traits] = [rule for rule in file.matrix.rules if _matches(rule, place)]
    traits = _merged([*sources, *([place.extra] if place.extra else ())])
    name = place.extra.name if place.extra else None
    recipe_name = place.recipe.lower() if place.recipe.lower() in BACKENDS else _short(place.recipe)
    parts = [f"{recipe_name}@{_short(place.pin or 'own')}", place.model and _short(place.model), name]
    cell_id = "+".join(part for part in parts if part)
    try:
        recipe = load_recipe(
            place.recipe,
            model=place.model,
            pin=commits.get(place.pin or "", place.pin),
            source=file.source,
            overrides=traits.set,
            base=file.path.parent,
        )
    except UsageError as error:
        raise UsageError(f"{file.path}: {cell_id}: {error.summary}", error.hint) from None
    return Cell(cell_id, name, recipe, traits)


def _merged(sources: Sequence[Traits]) -> Traits:
    data: dict[str, Any] = {"set": [], "slurm": {}}
    for traits in sources:
        given = traits.model_dump(include=set(Traits.model_fields), exclude_unset=True)
        data |= {**given, "set": [*data["set"], *traits.set], "slurm": data["slurm"] | given.get("slurm", {})}
    return Traits.model_validate(data)
