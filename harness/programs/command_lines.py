"""The command lines of llama-cli and llama-server."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.backends import BACKENDS
from harness.llama_flags import DOWNLOAD, HOST, KEPT_OUT, MODEL, PORT, PREFIX, default_in, has_effect
from harness.parsers.command_line import parted
from harness.programs.flags import ALL_LAYERS, Flags, setting_arguments, slot_arguments
from harness.schema.deployment import Deployment
from harness.schema.recipe import Recipe
from harness.schema.settings import RunSettings

_TRACE_LEVEL, _DEBUG_LEVEL = "4", "5"
_JSON_LINES = "--log-jsonl"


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


def server_arguments(recipe: Recipe, model: Path | None, flags: Flags, port: int, in_full: bool = False) -> list[str]:
    """A router has no `model`."""
    assert recipe.server
    run, line = recipe.run, recipe.server.command
    # At the debug level a server logs every token of every request. Only overridden tensors need that level.
    overrides = run.cpu_moe or any(has_effect(word, "moves tensors") for word in (*recipe.server_words, *run.env))
    log = list(_log_arguments(flags, _DEBUG_LEVEL if overrides or in_full else _TRACE_LEVEL))
    address = ("--host", recipe.server.host, "--port", str(port))
    if line:
        kept = parted(line[1:], KEPT_OUT, DOWNLOAD)[1]
        named = ("-m", str(model)) if model else ()
        log = log if model else [word for word in log if word != _JSON_LINES]  # a router prefixes its models' lines
        return [*log, *address, *named, *_chosen_settings(run, flags), *kept, *run.args, *recipe.server.args]
    assert model
    return [
        *log,
        *(flags.need("--temp", "--temperature"), "0", flags.need("--seed"), str(run.seed)),
        *address,
        *(("--offline",) if "--offline" in flags else ()),
        *serving_arguments(recipe, model, flags),
    ]


def _chosen_settings(run: RunSettings, flags: Flags) -> Iterator[str]:
    """Yield only what the recipe has set. The harness's own defaults would hide a fault of the user's line."""
    if run.context != RunSettings().context:
        yield from (flags.need("--ctx-size"), str(run.context))
    if isinstance(run.gpu_layers, int):
        yield from (flags.need("-ngl"), str(run.gpu_layers))
    yield from (*setting_arguments(run, flags), *slot_arguments(run, flags))


def deployment_of(given: Recipe, arguments: Sequence[str], flags: Flags) -> Deployment:
    """Return how `arguments` differ from the command line of a recipe as the user gave it."""
    assert given.server
    line = given.server.command
    typed, ran = (
        [" ".join((flag, *values)) for flag, values in flags.grouped(parted(each, MODEL)[1])]
        for each in (line[1:], arguments)
    )
    host, port = (
        [default_in(flags.entries.get(flag.name, "")) or "?", *flag.values(line)][-1] for flag in (HOST, PORT)
    )
    scheme = "https" if "--ssl-key-file" in line else "http"
    return Deployment(
        address=f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}{prefix_of(line)}",
        added=tuple(each for each in ran if each not in typed),
        left_out=tuple(each for each in typed if each not in ran),
    )


def prefix_of(line: Sequence[str]) -> str:
    return ["", *PREFIX.values(line)][-1]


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
        yield _JSON_LINES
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
