"""A router: which of its models are checked, and with what recipe; and starting one from a command line."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.checks.evidence import ROUTER
from harness.checks.other_run import outcome_of_run
from harness.checks.requests import FAILED_REQUEST
from harness.features.server.checks.process import PROCESS
from harness.features.server.own import deployment, left_running
from harness.llama_flags import DOWNLOAD, MODEL
from harness.parsers.command_line import is_router, parted
from harness.parsers.server_answers import RequestError
from harness.processes.context import Context, Parts
from harness.processes.server import LiveServer, serve
from harness.programs.router import Offered
from harness.recipe.command import anchored
from harness.recipe.inputs import preset_to_run
from harness.schema.build import SERVER
from harness.schema.deployment import RoutedModel
from harness.schema.recipe import ModelSettings, Recipe
from harness.schema.record import Record
from harness.schema.server import Server


def choose(offered: Sequence[Offered], recipe: Recipe, may_load: bool) -> tuple[list[Offered], dict[str, str]]:
    """Return the models to check, and why the others are not. Those that run come first: a load may evict them."""
    name = Path(recipe.model.path or "").name
    named = [each for each in offered if not recipe.model.is_unnamed and Path(each.path).name == name]
    has_own = any(each.source != "cache" for each in offered)

    def why_not(model: Offered) -> str | None:
        if not (model.path or DOWNLOAD.values(model.status.args)):
            return "names no model"  # older builds list the keys before a preset's first section as one
        if named:
            return None if model in named else "is not the model that was named"
        if model.is_running:
            return None
        if has_own and model.source == "cache":
            return "is only in this host's download cache"
        return None if may_load else "is not loaded, and the router does not load models on request"

    reasons = {each.id: why for each in offered if (why := why_not(each))}
    chosen = (each for each in offered if each.id not in reasons)
    return sorted(chosen, key=lambda each: not each.is_running), reasons


def recipe_for(model: Offered, recipe: Recipe, cwd: Path | None) -> Recipe:
    """If the recipe starts the router, its arguments for a model are that model's command line.

    Otherwise the model is held to the recipe, as any server is. The files can be read only if `cwd` is known.
    """
    assert recipe.server
    if not is_router(recipe):
        return recipe
    args = anchored(parted(model.status.args[1:], MODEL)[1], cwd) if cwd else ()
    server = recipe.server.model_copy(update={"command": (SERVER, *args), "args": ()})
    named = ModelSettings(path=str(cwd / model.path)) if cwd and model.path else recipe.model
    return recipe.with_run(args=()).model_copy(update={"server": server, "model": named})


def summary_of(name: str, record: Record) -> RoutedModel:
    digest = record.model.sha256 if record.model and record.server and not record.server.is_model_unverified else None
    return RoutedModel(**dict(outcome_of_run(record)), name=name, sha256=digest, placement=record.offload.placement)


def start_router(
    context: Context, api_key: str | None, check: Callable[[LiveServer], None], keep: Callable[[], bool] | None
) -> Parts:
    """`context` has the recipe with the router's command line. `keep` is as for any server."""
    with serve(_with_own_preset(context), PROCESS, api_key, may_keep=bool(keep), routes=True) as live:
        yield (server := Server(url=live.endpoint.url, argv=live.argv))
        yield deployment(live)
        try:
            with context.progress.step(f"Starting the router at {live.endpoint.url}"):
                live.await_health()
            check(live)
            live.running.check_alive()
        except RequestError as error:
            context.folder.write(FAILED_REQUEST, live.failed_request(ROUTER, error))
        if keep and keep():
            yield left_running(live, server)


def _with_own_preset(context: Context) -> Context:
    """The router runs in an empty folder, and must leave the real service's log alone, so it may need a copy."""
    server = context.recipe.server
    assert server
    words = list(server.command)
    for index, word in enumerate(words[1:], start=1):
        is_preset = words[index - 1].replace("_", "-") == "--models-preset" and Path(word).is_file()
        if is_preset and (text := os.fsencode(preset_to_run(Path(word)))) != Path(word).read_bytes():
            (copy := context.box.cwd.with_name("preset.ini")).write_bytes(text)
            words[index] = str(copy)
    changed = server.model_copy(update={"command": tuple(words)})
    return context.changed(recipe=context.recipe.model_copy(update={"server": changed}))
