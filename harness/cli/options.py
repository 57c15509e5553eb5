"""Arguments and options that several commands share."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from harness.recipe import shipped

if TYPE_CHECKING:
    from harness.schema.recipe import Recipe

RUN_HELP = "A run's folder, or its record.json."


def _recipe_names() -> list[str]:
    return list(shipped.by_name(shipped.LOCAL_RECIPES, shipped.RECIPES))


def _pin_names() -> list[str]:
    return list(shipped.by_name(shipped.LOCAL_PINS, shipped.PINS))


def output(flag: str, help: str, *, may_be_folder: bool = False) -> Any:
    """Return an option for a file to write. A path that cannot be one is refused before any work is done."""

    def check(path: Path | None) -> Path | None:
        if path and path.exists() and not (path.is_file() or (may_be_folder and path.is_dir())):
            raise BadParameter(f"{path} is {'a folder' if path.is_dir() else 'not a regular file'}. Name a file.")
        if path and (file := next(filter(os.path.isfile, path.parents), None)):
            raise BadParameter(f"{file} is not a folder. Choose another path.")
        return path

    return Option(flag, metavar="PATH" if may_be_folder else "FILE", help=help, callback=check)


RecipeName = Annotated[
    str,
    Argument(
        metavar="RECIPE",
        help="A shipped name, such as cpu or vulkan, a YAML file, or a record.json.",
        autocompletion=_recipe_names,
    ),
]
Line = Annotated[
    list[str] | None,
    Argument(metavar="[-- llama-server ARGUMENT...]", help="The server's command line, as it is deployed."),
]
Model = Annotated[
    str | None, Option("--model", metavar="PATH", help="A GGUF, a safetensors folder, a model.tar or hf:ORG/NAME.")
]
Pin = Annotated[
    str | None,
    Option("--pin", metavar="NAME|COMMIT", help="Another pin, or a full commit hash.", autocompletion=_pin_names),
]
Source = Annotated[
    str | None, Option("--source", metavar="URL|PATH", help="A git URL, clone, bundle or sdist with the commit.")
]
BinDir = Annotated[
    list[Path] | None,
    Option("--bin-dir", metavar="PATH", help="Binaries built elsewhere: a folder, a program, or archives. Repeatable."),
]
Image = Annotated[str | None, Option("--image", metavar="NAME", help="A container image that Podman or Docker has.")]
Wheel = Annotated[Path | None, Option("--wheel", metavar="FILE", help="A wheel of llama-cpp-python.")]
Python = Annotated[str | None, Option("--python", metavar="PATH", help="A Python that has llama-cpp-python.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one key of the recipe. Repeatable.")
]
Deep = Annotated[bool, Option("--deep", help="Also check the device on your model and on each architecture.")]
Soak = Annotated[
    str | None, Option("--soak", metavar="TIME", help="Send the server mixed traffic for this long, such as 10m.")
]
KeepServing = Annotated[bool, Option("--keep-serving", help="Check llama-server too, and leave it up if all passes.")]
TrustRecord = Annotated[bool, Option("--trust-record", help="Repeat even a record that can run programs.")]
Logs = Annotated[Path, Option("--logs", metavar="DIR", help="Where each run gets its folder.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout, and all else on stderr.")]
Csv = Annotated[Path | None, output("--csv", "Copy the results here, as CSV.")]
Rounds = Annotated[
    int | None,
    Option(metavar="N", min=6, max=100, help="Processes for each side and workload. By default 10, 30 or 100."),
]
Threshold = Annotated[float, Option(metavar="PERCENT", min=0, max=50, help="The least change of speed that counts.")]
Placement = StrEnum("Placement", ["full", "partial", "none"])
Expect = Annotated[Placement | None, Option(case_sensitive=False, help="Fail on any other placement.")]


@dataclass(frozen=True)
class RecipeFlags:
    """The flags that change a recipe. A command with a parameter named `flags` gets them all, in that place."""

    model: Model = None
    pin: Pin = None
    source: Source = None
    bin_dir: BinDir = None
    image: Image = None
    wheel: Wheel = None
    python: Python = None
    overrides: Overrides = None

    def changes(self) -> list[str]:
        from harness.recipe.load import artifact_overrides

        named = artifact_overrides(bin_dir=self.bin_dir, image=self.image, wheel=self.wheel, python=self.python)
        return [*named, *(self.overrides or ())]

    def with_set(self, **keys: object) -> "RecipeFlags":
        """Return a copy that also sets each of these keys that has a value. `__` stands for a dot."""
        added = (
            f"{key.replace('__', '.')}={json.dumps(value, ensure_ascii=False)}" for key, value in keys.items() if value
        )
        return replace(self, overrides=[*(self.overrides or ()), *added])

    def with_line(self, line: Sequence[str] | None) -> "RecipeFlags":
        """A line that was quoted whole is text, as in a recipe."""
        return self.with_set(server__command=line[0] if line and len(line) == 1 else line)

    def load(self, name: str | os.PathLike[str], first: Sequence[str] = (), **more: Any) -> "Recipe":
        """`first` are overrides that these flags may change again."""
        from harness.recipe.load import load_recipe

        changes = [*first, *self.changes()]
        return load_recipe(name, model=self.model, pin=self.pin, source=self.source, overrides=changes, **more)

    def load_for_measuring(self, name: str, last: Sequence[str] = (), **more: Any) -> "Recipe":
        """`last` are overrides that win over these flags."""
        from harness.recipe.for_commands import load_for_measuring

        changes = [*self.changes(), *last]
        return load_for_measuring(name, model=self.model, pin=self.pin, source=self.source, overrides=changes, **more)
