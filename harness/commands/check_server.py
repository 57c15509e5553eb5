"""The `check-server` command: the server checks, against a server that someone else has started."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import httpx

from harness.checks.evidence import ROUTER, TARGET
from harness.checks.requests import FAILED_REQUEST
from harness.commands.pipeline import record_parts, record_weights, run_steps
from harness.errors import UsageError
from harness.features.artifacts.base import Request, Subject
from harness.features.artifacts.choose import subject_for, supply
from harness.features.run.prepare_model import ModelPreparer, PreparedModel
from harness.features.server.parser import PARSER
from harness.features.server.router import choose, recipe_for, summary_of
from harness.features.server.running import check_running
from harness.features.server.session import Session
from harness.models.gguf_file import Extra, enforce
from harness.observers.listener import find_listener
from harness.parsers.command_line import as_started, is_router
from harness.parsers.server_answers import REQUESTS, RequestError
from harness.processes.context import Context
from harness.processes.server import failed_request
from harness.programs.endpoint import Endpoint, connect
from harness.programs.router import RoutedEndpoint, offered_by, router_props
from harness.programs.user_scripts import check_commands
from harness.recipe.for_commands import load_recipe_for_server
from harness.recipe.load import StrPath
from harness.recipe.server_inputs import read_inputs
from harness.records.run_folder import RunFolder
from harness.records.settings import secrets_of
from harness.redaction import Secrets
from harness.schema.deployment import Router
from harness.schema.recipe import ModelSettings, Recipe
from harness.schema.record import Record
from harness.schema.server import Server, ServerTarget
from harness.system.progress import Progress
from harness.verdicts.recorder import Recorder

_SECONDS_TO_TELL = 10


@dataclass(frozen=True)
class Asked:
    """The command's arguments."""

    url: str
    recipe: StrPath | Mapping[str, Any] | None
    model: str | None
    pin: str | None
    expect: str | None
    overrides: Sequence[str]
    log: Path | None
    no_placement: bool
    no_identity: bool
    api_key: str | None


@dataclass(frozen=True)
class Target:
    """A running server, and what it is held to."""

    url: str
    log: Path | None
    api_key: str | None
    recipe: Recipe
    wanted: ServerTarget
    has_model: bool = False
    """Otherwise the checks use the file that the server has loaded."""
    secrets: Secrets = field(default_factory=lambda: Secrets(()))
    context: Context | None = None
    """If the harness has started the server, it also has binaries to try the parser with."""


def check_server(asked: Asked, logs: Path, progress: Progress) -> Record:
    url = _base_url(asked.url)
    if asked.log and not asked.log.is_file():
        raise UsageError(f"{asked.log} is not a file", "Give --log a file with the server's output.")
    if asked.no_placement and (asked.log or asked.expect):
        raise UsageError("--no-placement contradicts --log and --expect", "Leave one of them out.")
    changes = [*([f"expect.offload={asked.expect}"] if asked.expect else ()), *asked.overrides]
    recipe, expect = load_recipe_for_server(asked.recipe, asked.model, asked.pin, changes, not asked.no_placement)
    wanted = ServerTarget(
        recipe=None if asked.recipe else recipe,
        expect=expect,
        backend=recipe.backend if asked.recipe else None,
        commit=recipe.source.commit if asked.pin or (asked.recipe and not recipe.artifact) else None,
        placement="off" if asked.no_placement else "from log" if asked.log else "no log",
        needs_identity=not asked.no_identity,
    )
    has_model = bool(asked.recipe or asked.model or recipe.model != ModelSettings())
    key = read_inputs(recipe, asked.api_key).api_key
    target = Target(url, asked.log, key, recipe, wanted, has_model)
    with connect(url, key, _SECONDS_TO_TELL, Path(os.devnull)) as endpoint:
        props = router_props(endpoint)
    if props is None and not is_router(recipe):
        return _check_one(target, logs, progress)
    recorder = _recorder_for(target, subject_for(recipe), logs, progress)
    return recorder.run(lambda: check_routed(recorder.folder, recorder.progress, target, progress, props or {}))


def check_routed(folder: RunFolder, told: Progress, target: Target, shown: Progress, props: Mapping[str, Any]) -> None:
    """Check each of a router's models, in a record of its own beside `folder`."""
    folder.write(ROUTER, router := Router(url=target.url, chosen=()))
    with connect(target.url, target.api_key, target.recipe.run.timeout, Path(os.devnull)) as endpoint:
        try:
            offered, listener = offered_by(endpoint), find_listener(*endpoint.address)
        except RequestError as error:
            return folder.write(FAILED_REQUEST, failed_request(ROUTER, error))
    chosen, passed_over = choose(offered, target.recipe, may_load=props.get("models_autoload") is not False)
    router = Router(url=target.url, chosen=tuple(each.id for each in chosen), passed_over=passed_over)
    folder.write(ROUTER, router)
    for model in chosen:
        recipe = recipe_for(model, target.recipe, listener.cwd if listener else None)
        secrets = folder.secrets | Secrets.among([], model.status.args)  # the router logs a model's arguments
        wanted = target.wanted.model_copy(update={"recipe": target.wanted.recipe and recipe})
        own = replace(target, recipe=recipe, wanted=wanted, has_model=not recipe.model.is_unnamed, secrets=secrets)
        with told.step(f"Checking the model {model.id}"):
            record = _check_one(own, folder.root.parent, shown, (model.id, listener is not None))
        router = router.model_copy(update={"models": (*router.models, summary_of(model.id, record))})
        folder.write(ROUTER, router)
    return None


def _recorder_for(target: Target, subject: Subject, logs: Path, progress: Progress) -> Recorder:
    stated, secrets = (
        None if target.wanted.recipe else target.recipe,
        secrets_of(target.recipe, target.api_key) | target.secrets,
    )
    recorder = Recorder(
        "check-server", stated, logs, progress, subject="server", artifact=subject.artifact, secrets=secrets
    )
    hidden = recorder.folder.hidden(target.wanted.model_dump(mode="json"))
    recorder.folder.write(TARGET, ServerTarget.model_validate(hidden))
    recorder.add(Server(url=target.url))
    return recorder


def _check_one(target: Target, logs: Path, progress: Progress, route: tuple[str, bool] | None = None) -> Record:
    """`route` is the name of a router's model, and whether that router is on this host."""
    recipe, subject = as_started(target.recipe), subject_for(target.recipe)
    inputs, recorder = read_inputs(recipe, target.api_key), _recorder_for(target, subject, logs, progress)
    folder, progress = recorder.folder, recorder.progress

    def work(endpoint: Endpoint, held: ExitStack) -> None:
        assert recipe.server
        if recipe.artifact:
            request = Request(recipe, (), folder.root, will_run=False, starts_programs=False)
            binaries, _, artifact = held.enter_context(supply(subject, request, progress))
            recorder.add(binaries.source, binaries.build, artifact)
        given = _prepare(recorder, recipe, subject, held) if target.has_model else None
        model, original, beside = (given.model, given.original, given.beside) if given else (None, None, None)
        check_commands(recipe.server, beside)
        extras = given.extras if given else _named_in_arguments(recorder, recipe, held)
        session = Session(recipe, folder, progress, endpoint, inputs, model, original, beside, extras=extras)
        if not recorder.judge().failure:
            record_parts(recorder, check_running(session, target.log))
        if target.context and model:
            own = target.context.changed(recipe=recipe, folder=folder, progress=progress, model=model)
            run_steps(recorder, own, [PARSER])

    with ExitStack() as held, connect(target.url, inputs.api_key, recipe.run.timeout, folder.path(REQUESTS)) as plain:
        endpoint = RoutedEndpoint(**vars(plain), name=route[0], is_local=route[1]) if route else plain
        return recorder.run(lambda: work(endpoint, held))


def _named_in_arguments(recorder: Recorder, recipe: Recipe, held: ExitStack) -> tuple[Extra, ...]:
    extras = tuple(ModelPreparer(recipe, recorder.folder.root, recorder.progress, held).extras(None, None))
    recorder.add(*(each.recorded for each in extras))
    return extras


def _prepare(recorder: Recorder, recipe: Recipe, subject: Subject, held: ExitStack) -> PreparedModel:
    # No llama-cli runs here, so the server's own arguments name extra models too.
    served = recipe.with_run(args=recipe.server_words)
    preparer = ModelPreparer(served, recorder.folder.root, recorder.progress, held)
    prepared = preparer.quantize_if_needed(preparer.prepare(), subject)
    recorder.add(prepared.model.identity)
    enforce(recipe.model, prepared.model.identity)
    record_weights(recorder, preparer, prepared)
    return prepared


def _base_url(typed: str) -> str:
    """Return the server's root URL. People leave out the scheme, and often give the URL for OpenAI's clients."""
    hint = "Give the server's address, such as http://127.0.0.1:9931. An API key goes in --api-key."
    try:
        url = httpx.URL(typed if "://" in typed else f"http://{typed}")
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL("")
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or (url.port or 0) > 65535:
        raise UsageError("that is not a server's URL", hint)
    return str(url).rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
