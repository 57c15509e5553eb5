"""Build a pinned llama.cpp, run it, and prove where the model really ran.

The names in `__all__` are the public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.api import check_server, diff, explain, gate, inspect_model, serve, verify
    from harness.errors import HarnessError
    from harness.recipe.load import load_recipe
    from harness.records.store import load_record
    from harness.schema.recipe import Recipe
    from harness.schema.record import Record

__version__ = "0.1.0"
__all__ = [
    "HarnessError",
    "Recipe",
    "Record",
    "check_server",
    "diff",
    "explain",
    "gate",
    "inspect_model",
    "load_recipe",
    "load_record",
    "serve",
    "verify",
]

# Imported on first use, so that `llama-harness --help` does not pay for them.
_HOMES = {
    "HarnessError": "errors",
    "Recipe": "schema.recipe",
    "Record": "schema.record",
    "load_recipe": "recipe.load",
    "load_record": "records.store",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(f"harness.{_HOMES.get(name, 'api')}"), name)
