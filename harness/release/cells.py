"""Read a matrix file, and list its cells, each with a stable id and a resolved recipe."""

import math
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
from harness.parsers.command_line import is_router
from harness.recipe import pins, shipped, validation, yaml_text
from harness.recipe.load import load_recipe
from harness.schema.matrix import Extra, Matrix, Selector, Traits
from harness.schema.recipe import Recipe, UpgradeSettings
from harness.system.installation import page

MAX_CELLS = 256  # the most jobs in one of GitHub's matrices
_MAX_COMBINATIONS = 100 * MAX_CELLS  # before `exclude`
_HINT = f"Fix the matrix. Every key is listed in {page('reference/matrices.md')}"

_Axis = Sequence[str | None]


class _Place(NamedTuple):
    recipe: str
    pin: str | None
    model: str | None
    extra: Extra | None
    aliases: tuple[str, ...] = ()

    @property
    def name(self) -> str | None:
        return self.extra.name if self.extra else None


@dataclass(frozen=True)
class Cell:
    id: str
    name: str | None
    recipe: Recipe
    traits: Traits

    @property
    def needs_gpu(self) -> bool:
        return self.recipe.has_devices and not self.recipe.expect.software_device


@dataclass(frozen=True)
class MatrixFile:
    path: Path
    matrix: Matrix
    pin: str | None
    """With --pin, the one pin that takes the place of the file's pins and branches."""
    source: str | None
    aliases: tuple[str, ...] = ()
    """The file's own names for the commit of --pin. Rules for those names still apply."""

    @property
    def branches(self) -> tuple[str, ...]:
        return () if self.pin else self.matrix.branches


def is_matrix(name: str) -> bool:
    """Whether a name that may also be a recipe's is that of a matrix."""
    if not Path(name).is_file():
        return name in shipped.by_name(shipped.LOCAL_RECIPES / "matrices", shipped.RECIPES / "matrices")
    data = yaml_text.read_file(Path(name)).data if Path(name).suffix in (".yaml", ".yml") else None
    return isinstance(data, dict) and "backend" not in data and bool(data.keys() & {"recipes", "include", "hosts"})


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
    file = MatrixFile(path, matrix, pin, str(place) if place else None)
    _check_size(file)
    file = replace(file, aliases=_aliases(matrix, pin, path.parent))
    if not 0 < len(list(islice(_places(file), MAX_CELLS + 1))) <= MAX_CELLS:
        raise UsageError(f"{path}: a matrix needs 1 to {MAX_CELLS} cells", _HINT)
    return file


def _aliases(matrix: Matrix, pin: str | None, base: Path) -> tuple[str, ...]:
    names = (*matrix.pins, *(name for extra in matrix.include for name in extra.pin if name not in matrix.branches))
    return tuple(name for name in names if pin and pins.find(name, base).commit == pins.find(pin, base).commit)


def rules_for_other_pins(file: MatrixFile) -> list[int]:
    """Return the numbers of the rules that --pin leaves without a cell."""
    places = list(_places(file)) if file.pin else []
    rules = enumerate(file.matrix.rules)
    return [index for index, rule in rules if places and not any(_matches(rule, place) for place in places)]


def cells_of(file: MatrixFile, commits: Mapping[str, str]) -> list[Cell]:
    """Return the cells of a matrix. `commits` has the commit of each branch."""
    matrix = file.matrix
    places, unpinned = list(_places(file)), _unpinned(file)
    everything = [*places, *_places(unpinned), *_crossed(unpinned, matrix.recipes, None)]
    # A misspelt rule would leave a cell on the wrong machine, or with a weaker recipe.
    for key, selectors in (("exclude", matrix.exclude), ("rules", matrix.rules)):
        for index, selector in enumerate(selectors):
            if not any(_matches(selector, place) for place in everything):
                raise UsageError(f"{file.path}: {key}.{index} matches no cell", _HINT)
    cells = _cells_at_one_pin(file, places) if file.pin else [_cell(file, place, commits) for place in places]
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
            hint = "`llama-harness matrix --list` has the ids."
            raise UsageError(f"--only {pattern} selects no cell; {advice}", hint)
    if chosen := [cell for cell in cells if (not wanted or any(is_named(cell, p) for p in wanted)) and keep(cell)]:
        return chosen
    raise UsageError("the selection is empty: none of these cells has failed", "Leave out --failed, or check --logs.")


def _words(patterns: Sequence[str]) -> list[str]:
    return [word.strip() for pattern in patterns for word in pattern.split(",")]


def is_named(cell: Cell, pattern: str) -> bool:
    """Whether `pattern` matches the cell's id, its recipe's name, or its own name."""
    names = (cell.id, cell.id.partition("@")[0], cell.name)
    return any(fnmatchcase(name.lower(), pattern.lower()) for name in names if name)


def is_claimed(cell: Cell, patterns: Sequence[str]) -> bool:
    """Whether --only gives the cell's exact id or name, which says that this host is the cell's machine."""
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


def _cells_at_one_pin(file: MatrixFile, places: Sequence[_Place]) -> list[Cell]:
    """Merge the cells that come to share an id under --pin. The result is required if any of them was.

    The other traits are those of the cell that was written for this commit, if there is one.
    """

    def rank(place: _Place) -> tuple[int, bool]:
        own = place.extra.pin if place.extra else ()
        fit = 1 if not own else 0 if {place.pin, *place.aliases}.isdisjoint(own) else 2
        return fit, _traits(file, place).required

    merged = [*places, *_places(_unpinned(file))]
    required = {_id(place._replace(pin=file.pin)) for place in merged if _traits(file, place).required}
    kept = {(_id(place), place.recipe.lower(), place.model): place for place in sorted(places, key=rank)}
    cells = [_cell(file, place, {}) for place in places if any(place is each for each in kept.values())]
    return [replace(each, traits=each.traits.model_copy(update={"required": each.id in required})) for each in cells]


def _unpinned(file: MatrixFile) -> MatrixFile:
    return replace(file, pin=None, aliases=())


def _check_size(file: MatrixFile) -> None:
    """Refuse an oversized matrix from the lengths of its lists. Nothing is expanded or looked up."""
    matrix = file.matrix

    def count(of: MatrixFile) -> list[int]:
        parts = [(matrix.recipes, None), *((extra.recipe, extra) for extra in matrix.include)]
        return [math.prod(map(len, _axes(of, *part))) for part in parts]

    crossed, *included = count(file)
    if (total := sum(count(_unpinned(file)))) > _MAX_COMBINATIONS:
        raise UsageError(f"{file.path}: {total:,} combinations, and a matrix needs 1 to {MAX_CELLS} cells", _HINT)
    if (fewest := sum(included) + (0 if matrix.exclude else crossed)) > MAX_CELLS:
        raise UsageError(f"{file.path}: {fewest:,} cells, and a matrix needs 1 to {MAX_CELLS} cells", _HINT)


def _axes(file: MatrixFile, recipes: Sequence[str], extra: Extra | None) -> tuple[Sequence[str], _Axis, _Axis]:
    matrix = file.matrix
    shared = () if extra and extra.artifact else (*matrix.pins, *matrix.branches)  # one file has one version
    versions = (file.pin,) if file.pin else (extra and extra.pin) or shared or (None,)
    return recipes, versions, (extra and extra.model) or matrix.models or (None,)


def _crossed(file: MatrixFile, recipes: Sequence[str], extra: Extra | None) -> Iterator[_Place]:
    return (_Place(*each, extra, file.aliases) for each in product(*_axes(file, recipes, extra)))


def _matches(selector: Selector, place: _Place) -> bool:
    def holds(patterns: Sequence[str], name: str | None) -> bool:
        names = (name or "", _short(name or ""))
        return not patterns or any(fnmatchcase(each.lower(), p.lower()) for each in names for p in patterns)

    has_pin = any(holds(selector.pin, name) for name in (place.pin, *place.aliases))
    return has_pin and holds(selector.recipe, place.recipe) and holds(selector.model, place.model)


def _short(name: str) -> str:
    plain = re.sub(r"\.(ya?ml|gguf|tar)$", "", name.rstrip("/").rpartition("/")[2] if "." in name else name)
    return plain[:12] if re.fullmatch("[0-9a-fA-F]{40}", plain) else re.sub(r"[^A-Za-z0-9._-]+", "-", plain).strip("-")


def _id(place: _Place) -> str:
    if place.extra and place.extra.id:
        return place.extra.id
    recipe = place.recipe.lower() if place.recipe.lower() in BACKENDS else _short(place.recipe)
    parts = [f"{recipe}@{_short(place.pin or 'own')}", place.model and _short(place.model)]
    if artifact := place.extra and place.extra.artifact:
        parts.append(_short(next(iter(artifact.paths), artifact.image or artifact.python or "")))
    parts.append(place.name)
    return "+".join(part for part in parts if part)


def _cell(file: MatrixFile, place: _Place, commits: Mapping[str, str]) -> Cell:
    cell_id, traits, artifact = _id(place), _traits(file, place), place.extra and place.extra.artifact
    named = [f"artifact={artifact.model_dump_json(exclude_defaults=True)}"] if artifact else []
    try:
        recipe = load_recipe(
            place.recipe,
            model=place.model,
            pin=commits.get(place.pin or "", place.pin),
            source=file.source,
            overrides=[*named, *traits.set],
            base=file.path.parent,
        )
    except UsageError as error:
        raise UsageError(f"{file.path}: {cell_id}: {error.summary}", error.hint) from None
    return Cell(cell_id, place.name, _held_to_production(recipe, file), traits)


def _held_to_production(recipe: Recipe, file: MatrixFile) -> Recipe:
    if not file.matrix.production or is_router(recipe):
        return recipe
    pin = pins.find(file.matrix.production, file.path.parent)
    if (pin.commit, pin.patches) == (recipe.source.commit, recipe.source.patches) and not recipe.artifact:
        return recipe
    against = pin.model_copy(update={"from_": (file.source,)}) if file.source else pin
    return recipe.model_copy(
        update={"compare": (recipe.compare or UpgradeSettings()).model_copy(update={"against": against})}
    )


def _traits(file: MatrixFile, place: _Place) -> Traits:
    sources: list[Traits] = [rule for rule in file.matrix.rules if _matches(rule, place)]
    sources += [place.extra] if place.extra else []
    data: dict[str, Any] = {"set": [], "slurm": {}}
    for traits in sources:
        given = traits.model_dump(include=set(Traits.model_fields), exclude_unset=True)
        data |= {**given, "set": [*data["set"], *traits.set], "slurm": data["slurm"] | given.get("slurm", {})}
    return Traits.model_validate(data)
