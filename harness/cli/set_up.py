"""The commands that set up: they get a host, a pin, a model or a build ready."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from harness.backends import BACKENDS
from harness.cli import options, progress
from harness.cli.options import RecipeFlags
from harness.cli.output import conclude, finish, print_json, print_result
from harness.errors import Exit, UsageError
from harness.reports.text import inert, size

if TYPE_CHECKING:
    from harness.release.cells import Cell, MatrixFile


def doctor(
    recipe: Annotated[
        str | None, Argument(metavar="[RECIPE]", help="Or a matrix, for its hosts. Without one, all six backends.")
    ] = None,
    model: options.Model = None,
    pin: options.Pin = None,
    source: options.Source = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Say what this host can build and run, and how to get what is missing.

    Example: llama-harness doctor cuda --set build.options.CMAKE_CUDA_ARCHITECTURES=90
    """
    from harness.commands.doctor import diagnose
    from harness.release.cells import cells_of, is_matrix, read_matrix
    from harness.reports.screens.host import of_diagnosis

    flags = RecipeFlags(model, pin, source, overrides=overrides)
    if recipe and is_matrix(recipe):
        _refuse_changes(model, overrides)
        file = read_matrix(recipe, pin, source)
        cells = cells_of(file, dict.fromkeys(file.branches, "0" * 40))  # no source is fetched
        if file.matrix.hosts:
            _diagnose_hosts(file, cells, as_json)
        recipes = list(
            {each.recipe.model_dump_json(include={"name", "build", "run"}): each.recipe for each in cells}.values()
        )
    else:
        recipes = [flags.load(name) for name in ([recipe] if recipe else BACKENDS)]
    with progress.for_stderr().step("Probing"):
        diagnosis = diagnose(recipes)
    print_result(diagnosis, of_diagnosis(diagnosis, in_full=bool(recipe)), as_json)
    if not any(each.can_build and each.can_run for each in diagnosis.recipes):
        raise typer.Exit(Exit.PREREQUISITE)


def _refuse_changes(model: str | None, overrides: list[str] | None) -> None:
    if model or overrides:
        raise UsageError("--model and --set do not apply to a matrix", "Put them in its `models` and `rules`.")


def _diagnose_hosts(file: "MatrixFile", cells: list["Cell"], as_json: bool) -> None:
    from harness.release.ssh.hosts import diagnose_hosts, not_ready
    from harness.reports.screens.host import of_hosts

    found = diagnose_hosts(file, cells, progress.for_stderr())
    reasons = not_ready(file, cells, found)
    data = {name: {"error": each} if isinstance(each, str) else each for name, each in found.items()}
    print_result({"hosts": data, "not_ready": reasons}, of_hosts(found, reasons), as_json)
    raise typer.Exit(Exit.PREREQUISITE if reasons else Exit.PASS)


def pin(
    ref: Annotated[str, Argument(metavar="REF", help="A tag, a branch or a commit.")],
    source: Annotated[
        str | None, Option("--source", metavar="URL|PATH", help="Where to look. By default, llama.cpp's repository.")
    ] = None,
    output: Annotated[
        Path | None, options.output("--output", "The pin file. By default, recipes/pins/REF.yaml.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Resolve a tag, branch or commit, and write a pin file.

    Example: llama-harness pin master --source ~/src/llama.cpp
    """
    from harness.commands.pin import write_pin

    pinned, path = write_pin(ref, source, output, progress.for_stderr())
    if as_json:
        print_json({**pinned.model_dump(mode="json"), "path": str(path)})
    else:
        print(inert(f"{ref} is {pinned.commit}"))
        print(inert(f"Wrote {path}. Use it with --pin {output or path.stem}"))


def model(
    path: Annotated[
        str,
        Argument(metavar="PATH", help="A GGUF, a safetensors folder, a model.tar, hf:ORG/NAME[@REVISION] or canary."),
    ],
    quantize: Annotated[
        list[str] | None, Option(metavar="TYPES", help="Quantize it, as to Q4_K_M or Q4_K_M,Q8_0.")
    ] = None,
    output: Annotated[
        Path | None, options.output("--output", "Copy the GGUF to this file, or into this folder.", may_be_folder=True)
    ] = None,
    pin: options.Pin = None,
    source: options.Source = None,
    bin_dir: options.BinDir = None,
    image: options.Image = None,
    wheel: options.Wheel = None,
    python: options.Python = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Print a model's identity and lineage. Safetensors are converted first, with the CPU build's tools.

    Example: llama-harness model model.tar --quantize Q4_K_M --output model.gguf
    """
    from harness.commands.model import make_models
    from harness.reports.screens.run import of_model

    flags = RecipeFlags(path, pin, source, bin_dir, image, wheel, python, overrides)
    kinds = dict.fromkeys(kind.strip() for each in quantize or () for kind in each.split(",") if kind.strip())
    recipes = [flags.load("cpu", first=[f"model.quantize={kind}"]) for kind in kinds] or [flags.load("cpu")]
    made = make_models(recipes, output, progress.for_stderr())
    print_result({"models": made} if len(made) > 1 else made[0], map(of_model, made), as_json)


def build(
    recipe: options.RecipeName,
    *,
    flags: RecipeFlags,
    deep: options.Deep = False,
    export: Annotated[
        Path | None,
        options.output(
            "--export", "Write a .tar.gz with the binaries, licences and record; or the wheel.", may_be_folder=True
        ),
    ] = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Fetch and build, and run nothing: for builders without a GPU.

    Example: llama-harness build portable --export llama.tar.gz
    """
    from harness.commands.build import build

    conclude(partial(build, flags.load(recipe, deep=deep), export=export), logs, as_json)


def bundle(
    recipes: Annotated[list[str], Argument(metavar="RECIPE...", help="Shipped names or YAML files. Or one matrix.")],
    output: Annotated[Path, options.output("--output", "The bundle: a zip file that Python can run.")],
    platform: Annotated[
        str | None, Option(metavar="NAME", help="linux-x86_64, linux-aarch64 or macos-arm64. By default, this host's.")
    ] = None,
    python_version: Annotated[
        str | None, Option(metavar="3.N", help="The target's Python. By default, this one.")
    ] = None,
    have: Annotated[
        Path | None, Option(metavar="FILE", help="What `pip list` prints on the target. Those wheels are left out.")
    ] = None,
    with_models: Annotated[bool, Option("--with-models", help="Add each recipe's model, as a GGUF.")] = False,
    model: options.Model = None,
    pin: options.Pin = None,
    source: options.Source = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Write one file with the harness, its wheels and the pinned source, for a machine without a network.

    Example: llama-harness bundle cuda --output cuda.pyz --platform linux-aarch64 --python-version 3.12
    """
    from harness.bundles.wheels import read_installed, target_for
    from harness.commands.bundle import bundle_recipes, write_bundle
    from harness.release.cells import is_matrix
    from harness.release.gate import MatrixChoice
    from harness.release.matrix import MatrixOptions, list_cells
    from harness.release.portable import parts_of
    from harness.release.screens import of_bundle

    target, installed = target_for(platform, python_version), read_installed(have) if have else {}
    shown = progress.for_stderr()
    if len(recipes) == 1 and is_matrix(recipes[0]):
        _refuse_changes(model, overrides)
        _, cells, _ = list_cells(MatrixChoice(recipes[0], pin, source), MatrixOptions(Path()), shown)
        with parts_of(cells, shown, True, with_models) as parts:
            made = write_bundle(parts, (), output, target, installed, shown)
    else:
        loaded = [RecipeFlags(model, pin, source, overrides=overrides).load(name) for name in recipes]
        made = bundle_recipes(loaded, output, target, installed, with_models, shown)
    finish(made, [of_bundle(made)], as_json, Exit.PASS)


def clean(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Remove the entries whose names start like this.")
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="Remove every build and source. Derived models go by name.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List the cached builds, sources and derived models, or remove some. Your models and records always stay.

    Example: llama-harness clean vulkan-f5e6915
    """
    from harness.builds import cleanup
    from harness.models.derived import describe, own_files
    from harness.system import cache

    entries = cleanup.entries(describe)
    if names or everything:
        cleanup.finish_removals()
        chosen = cleanup.select(entries, names) if names else [each for each in entries if each.kind != "derived"]
        entries = [cleanup.remove(entry, own_files) for entry in chosen]
    out = sys.stderr if as_json else sys.stdout
    for entry in entries:
        notes = "".join(f"  {inert(note)}" for note in (entry.model, entry.state != "kept" and entry.state) if note)
        print(f"{entry.kind:7}  {entry.name:40}  {size(entry.bytes):>10}  {entry.modified:%Y-%m-%d}{notes}", file=out)
        for path in entry.set_aside:
            print(inert(f"  kept {path}"), file=out)
    if not (names or everything):
        advice = "Remove entries with `clean NAME`, or all builds and sources with `clean --all`."
        advice = advice if entries else "It holds no builds, sources or derived models."
        print(inert(f"The cache is {cache.root()}. {advice}"), file=out)
    if as_json:
        print_json({"cache": str(cache.root()), "entries": entries})
    if any(entry.state == "in use" for entry in entries):
        raise typer.Exit(Exit.FAIL)
