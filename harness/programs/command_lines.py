"""The command lines of llama-cli and llama-server."""

from collections.abc import Iterator
from pathlib import Path

from harness.backends import BACKENDS
from harness.llama_flags import has_effect
from harness.programs.flags import ALL_LAYERS, Flags, setting_arguments, slot_arguments
from harness.schema.recipe import Recipe

_TRACE_LEVEL, _DEBUG_LEVEL = "4", "5"


def cli_arguments(recipe: Recipe, model: Path, flags: Flags, transcript: Path) -> list[str]:
    run = recipe.run
    return [
        # Flags act as they are parsed, and some start the backends: logging must come first.
        *_log_arguments(flags),
        *("-m", str(model), flags.need("--ctx-size"), str(run.context)),
        *placement_arguments(recipe, flags),
        *setting_arguments(run, flags),
        *(flags.need("--n-predict", "--predict"), str(run.tokens)),
        *(flags.need("--temp", "--temperature"), "0", flags.need("--seed"), str(run.seed)),
        *(flag for flag in ("--jinja", "--no-escape", "--offline") if flag in flags),
        *(() if flags.has_chat_ui else (flags.need("--conversation"), flags.need("--no-display-prompt"))),
        *(("--output-file", str(transcript)) if "--output-file" in flags else ()),
        *("-p", run.prompt),
        *run.args,
    ]


def server_arguments(recipe: Recipe, model: Path, flags: Flags, port: int, in_full: bool = False) -> list[str]:
    assert recipe.server
    run, args = recipe.run, (*recipe.run.args, *recipe.server.args)
    # At the debug level a server logs every token of every request. Only overridden tensors need that level.
    overrides = run.cpu_moe or any(has_effect(word, "moves tensors") for word in (*args, *run.env))
    return [
        *_log_arguments(flags, _DEBUG_LEVEL if overrides or in_full else _TRACE_LEVEL),
        *(flags.need("--temp", "--temperature"), "0", flags.need("--seed"), str(run.seed)),
        *("--host", recipe.server.host, "--port", str(port)),
        *(("--offline",) if "--offline" in flags else ()),
        *serving_arguments(recipe, model, flags),
    ]


def serving_arguments(recipe: Recipe, model: Path, flags: Flags) -> list[str]:
    """The part of the server's command line that a user would keep."""
    run = recipe.run
    return [
        *("-m", str(model), flags.need("--ctx-size"), str(run.context), flags.need("--jinja")),
        *placement_arguments(recipe, flags),
        *setting_arguments(run, flags),
        *slot_arguments(run, flags),
        *run.args,
        *(recipe.server.args if recipe.server else ()),
    ]


def tool_arguments(recipe: Recipe, cli: Flags, own: Flags) -> list[str]:
    """Return the flags for those of the recipe's settings that another llama.cpp tool supports."""
    return [
        *_log_arguments(own),
        *placement_arguments(recipe, own),
        *setting_arguments(recipe.run, own),
        *(word for flag, values in cli.grouped(recipe.run.args) if flag in own for word in (flag, *values)),
    ]


def _log_arguments(flags: Flags, level: str = _DEBUG_LEVEL) -> Iterator[str]:
    if flags.log_format == "json":
        yield "--log-jsonl"
    if flags.mentions("--log-colors", "off"):
        yield from ("--log-colors", "off")
    yield from (flags.need("-lv"), level)


def placement_arguments(recipe: Recipe, flags: Flags) -> Iterator[str]:
    layers = recipe.run.gpu_layers
    if layers == "auto":
        yield from (flags.need("--fit"), "on")
    elif "--fit" in flags:
        yield from ("--fit", "off")
    if not BACKENDS[recipe.backend].has_devices:
        # Binaries built elsewhere may have a GPU backend, and -ngl 0 would still send it prompts.
        yield from ("--device", "none") if "--device" in flags else (flags.need("-ngl"), "0")
    elif layers != "auto":
        everything = "all" if flags.mentions("-ngl", "'all'") else ALL_LAYERS
        yield from (flags.need("-ngl"), everything if layers == "all" else str(layers))
