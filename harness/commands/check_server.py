"""The `check-server` command: the server checks, against a server that someone else has started."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx

from harness.checks.evidence import TARGET
from harness.commands.pipeline import record_parts, record_weights
from harness.errors import UsageError
from harness.features.artifacts.base import Request, Subject
from harness.features.artifacts.choose import subject_for, supply
from harness.features.run.prepare_model import ModelPreparer, PreparedModel
from harness.features.server.running import check_running
from harness.features.server.session import Session
from harness.models.gguf_file import enforce
from harness.parsers.server_answers import REQUESTS
from harness.programs.endpoint import connect
from harness.programs.user_scripts import check_commands
from harness.recipe.for_commands import load_recipe_for_server
from harness.recipe.server_inputs import ServerInputs, read_inputs
from harness.records.settings import secrets_of
from harness.schema.recipe import ModelSettings, Recipe
from harness.schema.record import Record
from harness.schema.server import Server, ServerTarget
from harness.system.progress import Progress
from harness.verdicts.recorder import Recorder


@dataclass(frozen=True)
class Asked:
    """The command's arguments."""

    url: str
    recipe: str | None
    model: str | None
    pin: str | None
    expect: str | None
    overrides: Sequence[str]
    log: Path | None
    no_placement: bool
    no_identity: bool
    api_key: str | None


def check_server(asked: Asked, logs: Path, progress: Progress) -> Record:
    url = _base_url(asked.url)
    if asked.log and not asked.log.is_file():
        raise UsageError(f"{asked.log} is not a file", "Give --log a file with the server's output.")
    if asked.no_placement and (asked.log or asked.expect):
        raise UsageError("--no-placement contradicts --log and --expect", "Leave one of them out.")
    changes = [*([f"expect.offload={asked.expect}"] if asked.expect else ()), *asked.overrides]
    recipe, expect = load_recipe_for_server(asked.recipe, asked.model, asked.pin, changes, not asked.no_placement)
    inputs = read_inputs(recipe, asked.api_key)
    stated, secrets = recipe if asked.recipe else None, secrets_of(recipe, inputs.api_key)
    subject = subject_for(recipe)
    recorder = Recorder(
        "check-server", stated, logs, progress, subject="server", artifact=subject.artifact, secrets=secrets
    )
    target = ServerTarget(
        recipe=None if stated else recorder.folder.hidden(recipe.model_dump(mode="json")),
        expect=expect,
        backend=recipe.backend if stated else None,
        commit=recipe.source.commit if asked.pin or (stated and not recipe.artifact) else None,
        placement="off" if asked.no_placement else "from log" if asked.log else "no log",
        needs_identity=not asked.no_identity,
    )
    recorder.folder.write(TARGET, target)
    recorder.add(Server(url=url))
    return recorder.run(lambda: _check(recorder, recipe, subject, url, inputs, asked))


def _check(recorder: Recorder, recipe: Recipe, subject: Subject, url: str, inputs: ServerInputs, asked: Asked) -> None:
    folder, progress = recorder.folder, recorder.progress
    assert recipe.server
    with ExitStack() as held, connect(url, inputs.api_key, recipe.run.timeout, folder.path(REQUESTS)) as endpoint:
        if recipe.artifact:
            request = Request(recipe, (), folder.root, will_run=False, starts_programs=False)
            binaries, _, artifact = held.enter_context(supply(subject, request, progress))
            recorder.add(binaries.source, binaries.build, artifact)
        has_model = asked.recipe or asked.model or recipe.model != ModelSettings()
        given = _prepare(recorder, recipe, subject, held) if has_model else None
        model, original, beside = (given.model, given.original, given.beside) if given else (None, None, None)
        check_commands(recipe.server, beside)
        extras = given.extras if given else ()
        session = Session(recipe, folder, progress, endpoint, inputs, model, original, beside, extras=extras)
        if not recorder.judge().failure:
            record_parts(recorder, check_running(session, asked.log))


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
