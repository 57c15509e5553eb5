"""Arguments and options that several commands share."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from harness.recipe import shipped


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
Deep = Annotated[bool, Option("--deep", help="Compare the device with the CPU on long prompts and every weight type.")]
KeepServing = Annotated[bool, Option("--keep-serving", help="Check llama-server too, and leave it up if all passes.")]
TrustRecord = Annotated[bool, Option("--trust-record", help="Repeat even a record that can run programs.")]
Logs = Annotated[Path, Option("--logs", metavar="DIR", help="Where each run gets its folder.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout, and all else on stderr.")]
Csv = Annotated[Path | None, output("--csv", "Copy the results here, as CSV.")]
RecordFolders = Annotated[
    list[Path] | None,
    Option("--logs", metavar="DIR", help="Where records lie, at any depth. Repeatable; ./logs by default."),
]
Trust = Annotated[
    list[Path] | None, Option(metavar="KEY", help="Demand a signature by this public key, or by another given.")
]


RUN_HELP = "A run's folder, or its record.json."


LOOKS = (10, 30, 100)

Rounds = Annotated[
    int | None,
    Option(metavar="N", min=6, max=100, help="Processes for each side and workload. By default 10, 30 or 100."),
]
Threshold = Annotated[float, Option(metavar="PERCENT", min=0, max=50, help="The least change of speed that counts.")]


class Placement(StrEnum):
    full = "full"
    partial = "partial"
    none = "none"


Callers = Annotated[int | None, Option(metavar="N", min=1, max=256, help="The most callers at once. The default is 4.")]


MatrixName = Annotated[str | None, Argument(metavar="[FILE]", help="A matrix. By default, the one named `default`.")]
MatrixPin = Annotated[str | None, Option("--pin", metavar="NAME|COMMIT", help="This pin in place of all the matrix's.")]
At = Annotated[str, Option(metavar="BRANCH=COMMIT,...", help="Where the matrix's branches were.", show_default=False)]
MaxAge = Annotated[float | None, Option(metavar="DAYS", min=0, max=36500, help="In place of max_age_days.")]
