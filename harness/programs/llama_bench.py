"""llama-bench: one process for one row, so that its log and its memory belong to that row alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.llama_flags import OVERRIDE_TENSOR, flag_named
from harness.programs.flags import ALL_LAYERS, Flags, setting_arguments
from harness.schema.recipe import Recipe
from harness.schema.settings import OF_A_SERVER, RunSettings
from harness.schema.speed import SpeedTest

_FIT_MARGIN_MIB = "1024"  # what llama-cli leaves


def bench_arguments(
    recipe: Recipe, model: Path, work: SpeedTest, repetitions: int, cli: Flags, own: Flags
) -> list[str]:
    run, prefill = recipe.run, work.test == "prefill"
    threads = (prefill and run.batch_threads) or run.threads
    # A flag that is given twice starts a sweep.
    devices = ["none"] if not recipe.has_devices and "--device" in own else run.devices
    run = run.changed({"threads": threads, "batch_threads": None, "devices": devices})
    return [
        *("-v", "-o", "jsonl", "-m", str(model), "-r", str(repetitions)),
        *("-p", str(work.tokens if prefill else 0), "-n", str(0 if prefill else work.tokens)),
        *((own.need("--n-depth"), str(work.depth)) if work.depth else ()),
        *_layers(recipe, own),
        *setting_arguments(run, own),
        *_other_args(run, cli, own),
    ]


def _layers(recipe: Recipe, own: Flags) -> Sequence[str]:
    layers = 0 if not recipe.has_devices else recipe.run.gpu_layers
    if layers == "auto":
        return (own.need("--fit-target"), _FIT_MARGIN_MIB, own.need("--fit-ctx"), str(recipe.run.context))
    return ("-ngl", ALL_LAYERS if layers == "all" else str(layers))


def _other_args(run: RunSettings, cli: Flags, own: Flags) -> Iterator[str]:
    if patterns := OVERRIDE_TENSOR.values(run.args):
        yield from ("-ot", ";".join(patterns).replace(",", ";"))
    for word, values in cli.grouped(run.args):
        yield from () if OVERRIDE_TENSOR.has(word) else _translated(word, values, own)


def _translated(word: str, values: Sequence[str], own: Flags) -> Sequence[str]:
    words = flag.in_bench.split() if (flag := flag_named(word)) and flag.in_bench else []
    return (*words, *values) if words and words[0] in own else ()


def applied(run: RunSettings, cli: Flags, own: Flags) -> RunSettings:
    """The part of the settings that llama-bench can be told."""
    groups = [(flag, *values) for flag, values in cli.grouped(run.args) if _translated(flag, values, own)]
    kept = {
        "args": tuple(word for group in groups for word in group),
        "env": {name: value for name, value in run.env.items() if not name.startswith("LLAMA_ARG_")},
        "context": run.context if run.gpu_layers == "auto" else RunSettings().context,
    }
    return run.model_copy(update=kept | dict.fromkeys(OF_A_SERVER))


def left_out(run: RunSettings, cli: Flags, own: Flags) -> list[str]:
    """The rest, as flags with their values and as NAME=VALUE."""
    kept = applied(run, cli, own)
    groups = [(flag, *values) for flag, values in cli.grouped(run.args) if not _translated(flag, values, own)]
    names = [name for name in (*OF_A_SERVER, "context") if getattr(run, name) != getattr(kept, name)]
    return [
        *(word for group in groups for word in group),
        *(f"env.{name}={value}" for name, value in run.env.items() if name not in kept.env),
        *(f"run.{name}={getattr(run, name)}".lower() for name in names),
    ]
