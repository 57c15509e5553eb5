"""Cells as the parts of a bundle: a matrix that needs no other file, and whose records count for the first one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml

from harness.bundles.launcher import MATRIX as MATRIX
from harness.commands.bundle import collecting
from harness.release.cells import Cell
from harness.system.progress import Progress


@contextmanager
def parts_of(
    cells: Sequence[Cell], progress: Progress, with_sources: bool, with_models: bool, may_hold_secrets: bool = False
) -> Iterator[dict[str, Path]]:
    """Models and artifacts go as they are. A model that was converted first would be another cell's."""
    with collecting(progress, may_hold_secrets) as parts:
        include = []
        for cell in cells:
            parts.add_recipe(cell.id, cell.recipe, "as it is" if with_models else None, with_sources, is_cell=True)
            traits = {"name": cell.name, "required": cell.traits.required, "variants": list(cell.traits.variants)}
            include.append({"id": cell.id, "recipe": f"{cell.id}.yaml", **traits})
        parts.add_text(MATRIX, yaml.safe_dump({"include": include}))
        yield parts.paths
