"""The server checks, against a server that someone else has started."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx

from harness.checks.outcome import Outcome, failed, passed, unavailable, undecided
from harness.checks.placement.expectations import judge_expectations
from harness.checks.placement.from_log import judge_placement
from harness.checks.server import identity
from harness.errors import UsageError
from harness.models.gguf_file import enforce, open_model
from harness.observers.listener import find_listener
from harness.parsers.llama_log import read_facts
from harness.parsers.log_facts import LogFacts
from harness.programs.endpoint import RequestError, connect
from harness.programs.user_scripts import check_commands
from harness.recipe.server_inputs import ServerInputs
from harness.records.recorder import Attempt
from harness.schema.recipe import Expectations
from harness.schema.server import Server
from harness.steps.prepare_model import ModelPreparer
from harness.steps.run_model import tensor_table
from harness.steps.server.requests import HEALTH, PLACEMENT, REQUESTS, Checks, await_health, explain_request, run_steps
from harness.system import files, logfile

_LOG = "server.log"


@dataclass(frozen=True)
class Target:
    """A server, and what it is held to."""

    url: str
    inputs: ServerInputs
    log: Path | None
    check_placement: bool
    has_model: bool
    commit: str | None
    backend: str | None
    expect: Expectations


def base_url(typed: str) -> str:
    """People give the address with or without a scheme, and often the one for OpenAI's clients."""
    hint = "Give the server's address, such as http://127.0.0.1:9931. An API key goes in --api-key."
    try:
        url = httpx.URL(typed if "://" in typed else f"http://{typed}")
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL("")
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or (url.port or 0) > 65535:
        raise UsageError("that is not a server's URL", hint)
    return str(url).rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")


def check_server(attempt: Attempt, target: Target) -> None:
    recipe = attempt.recipe
    attempt.note(server=Server(url=target.url))
    with (
        ExitStack() as held,
        connect(target.url, target.inputs.api_key, recipe.run.timeout, attempt.folder / REQUESTS) as endpoint,
    ):
        checks = Checks(attempt, endpoint, target.inputs, None, None, None)
        if target.has_model:
            workshop = ModelPreparer(recipe, attempt.folder, attempt, held)
            prepared = workshop.quantize_if_needed(workshop.prepare(), None)
            attempt.note(model=prepared.model.identity)
            enforce(recipe.model, prepared.model.identity)
            checks.model, checks.original, checks.beside = prepared.model, prepared.original, prepared.beside
        assert recipe.server
        check_commands(recipe.server, checks.beside)
        steps = (
            (HEALTH, lambda: _health(checks)),
            (identity.NAME, lambda: _identity(checks, target.commit)),
            (identity.ADAPTERS, checks.adapters),
            (PLACEMENT, lambda: _placement(checks, target)),
            *checks.answers(),
        )
        run_steps(attempt, steps, explain_request)
        if checks.model and not attempt.has_failed:
            checks.model.check_unchanged()


def _health(checks: Checks) -> Outcome:
    try:
        with checks.attempt.step(f"Checking {checks.endpoint.url}"):
            return await_health(checks.endpoint, lambda: True)
    except RequestError as error:
        if error.timed_out or error.status in (401, 403):
            raise
        summary = f"no llama-server answers at {checks.endpoint.url}: {error}"
        hint = "Check the URL and the port. `llama-harness explain LOG` tells why a server ended."
        return failed(HEALTH, "runtime-environment", summary, hint)


def _identity(checks: Checks, commit: str | None) -> Outcome:
    """Without a model of the user's, the server's own file is the one that the later checks use."""
    url = httpx.URL(checks.endpoint.url)
    listener = checks.listener = find_listener(url.host, url.port or (443 if url.scheme == "https" else 80))
    if not (listener and listener.cwd):
        return checks.identity(commit, lambda reported: None)
    path = listener.cwd / checks.endpoint.field(identity.Props, "/props").model_path
    if not listener.may_have_another(path):
        if checks.model is None:
            checks.attempt.notice("No model was given, so the server is held to the file that it has loaded.")
        is_given = checks.model and path.samefile(checks.model.path)
        loaded = checks.model if checks.model and is_given else open_model(str(path), checks.attempt)
        if not any(map(listener.may_have_another, loaded.paths)):
            model = checks.model = checks.model or loaded
            checks.attempt.note(model=model.identity)
            return checks.identity(commit, lambda reported: loaded.identity.sha256 == model.identity.sha256)
    by_sizes = checks.identity(commit, lambda reported: None)
    return by_sizes if by_sizes.failure else identity.changed_since_start(identity.NAME, str(path))


def _placement(checks: Checks, target: Target) -> Outcome:
    attempt = checks.attempt
    if not target.check_placement:
        return unavailable(PLACEMENT, "not checked, as was asked")
    if target.log is None:
        return undecided(PLACEMENT, "placement is unknown without the server's log: give --log, or --no-placement")
    copy = attempt.folder / _LOG
    with files.replacing(copy) as scratch, scratch.open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.writelines(logfile.from_file(target.log).pieces)
    facts = read_facts(logfile.from_file(copy))
    if sign := _sign_of_another_server(checks, target.log, facts):
        return undecided(PLACEMENT, f"{target.log.name} {sign}, so it is not this server's log")
    offload = judge_placement(facts, tensor_table(checks.model) if checks.model else None)
    attempt.note(offload=offload)
    attempt.note_server(offload=offload)
    if offload.placement == "unknown":
        return undecided(PLACEMENT, f"{offload.summary}; start the server with -lv 4")
    outcome, expect = judge_expectations(offload, target.expect, target.backend), target.expect
    if not outcome.failure and expect.offload == "full" and not expect.host_kv_cache and offload.kv_cache == "unknown":
        return undecided(PLACEMENT, "the log does not show where the KV cache is")
    if checks.listener or outcome.check.status != "pass":
        return outcome
    return passed(PLACEMENT, f"{outcome.check.detail}; the log is tied to this server by the model's path only")


def _sign_of_another_server(checks: Checks, log: Path, facts: LogFacts) -> str | None:
    listener, load, record = checks.listener, facts.load, checks.attempt.record
    assert record.server
    if load.path != record.server.model_path:
        return f"shows the loading of {load.path or 'no model'}"
    if listener and log.stat().st_mtime < listener.started:
        return "was last written before the server started"
    copy = logfile.from_file(checks.attempt.folder / _LOG)
    return identity.sign_of_another_server(
        copy, load.start.number if load.start else 0, listener.port if listener else None
    )
