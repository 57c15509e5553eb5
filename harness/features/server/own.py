"""Start the build's llama-server, send it the requests, and stop it or leave it up."""

from collections.abc import Callable
from dataclasses import replace

from harness.checks import requests
from harness.checks.evidence import RUN
from harness.features.run.prepare_model import PreparedModel
from harness.features.server.checks import adapters, identity, process
from harness.features.server.requests import ask_adapters, ask_identity, requests_for_answers, with_named
from harness.features.server.session import Requests, Session, send
from harness.features.server.soak import soak_requests
from harness.observers.tracer import Tracer, tracing
from harness.parsers.server_answers import REQUESTS
from harness.processes.context import Context, Parts
from harness.processes.observe import about_trace
from harness.processes.server import LiveServer, serve
from harness.programs.command_lines import deployment_of
from harness.recipe.server_inputs import ServerInputs
from harness.schema.build import SERVER
from harness.schema.deployment import Deployment
from harness.schema.observation import Observation
from harness.schema.recipe import Recipe
from harness.schema.server import FailedRequest, Server
from harness.schema.settings import is_loopback


def check_own(
    context: Context, prepared: PreparedModel, inputs: ServerInputs, keep: Callable[[], bool] | None
) -> Parts:
    """`keep`, if given, is asked after the last request, and says whether to leave the server running."""
    recipe, folder, progress = context.recipe, context.folder, context.progress
    assert recipe.server
    if not (is_loopback(recipe.server.host) or inputs.api_key):
        progress.notice(f"The server listens on {recipe.server.host} without an API key: set server.api_key_env.")
    context.flags_of(SERVER)  # is asked without the tracer
    run = folder.read(RUN, Observation)
    with (
        tracing(process.PROCESS, run.why_untraced if run else None) as tracer,
        serve(
            _for_serving(context, tracer), process.PROCESS, inputs.api_key, requests=REQUESTS, may_keep=bool(keep)
        ) as live,
    ):
        yield (server := Server(url=live.endpoint.url, argv=live.argv))
        yield deployment(live)
        session = Session(
            recipe,
            folder,
            progress,
            live.endpoint,
            inputs,
            context.model,
            prepared.original,
            prepared.beside,
            context.workload,
            context.extras,
        )
        yield from send(folder, _requests(session, live, tracer), live.failed_request)
        context.model.check_unchanged()
        if keep and keep():
            yield left_running(live, server)
        elif not folder.read(requests.FAILED_REQUEST, FailedRequest):
            live.stop()
            folder.write(process.PROCESS, _observed(live, tracer))


def left_running(live: LiveServer, server: Server) -> Server:
    live.running.launch.keep = True
    live.context.progress.notice(f"The server's log goes on in {live.running.log}")
    return server.model_copy(update={"pid": live.running.child.pid})


def deployment(live: LiveServer) -> Deployment | None:
    context, given = live.context, live.context.folder.record.recipe
    if not (given and given.server and given.server.command):
        return None
    if "/" in (program := given.server.command[0]):
        context.progress.notice(f"The recipe's binaries are run in place of {program}. --bin-dir names other ones.")
    arguments = context.folder.hidden(list(live.argv[len(context.binaries.command(SERVER)) :]), "argv")
    return deployment_of(given, arguments, context.flags_of(SERVER))


def _observed(live: LiveServer, tracer: Tracer) -> Observation:
    return live.seen.model_copy(update=about_trace(tracer, live.context.model, live.context.folder.root))


def _for_serving(context: Context, tracer: Tracer) -> Context:
    return context.with_env(tracer.environment(context.box.env)).changed(recipe=_counting_for_a_client(context.recipe))


def _counting_for_a_client(recipe: Recipe) -> Recipe:
    """Turn --metrics on for a client. Nothing else tells a request that was answered from one that was refused."""
    assert recipe.server
    if not recipe.server.client or "--metrics" in recipe.server_words:
        return recipe
    counting = recipe.server.model_copy(update={"args": (*recipe.server.args, "--metrics")})
    return recipe.model_copy(update={"server": counting})


def _requests(session: Session, live: LiveServer, tracer: Tracer) -> Requests:
    folder, model = session.folder, live.context.model

    def health() -> None:
        with session.progress.step(f"Starting {SERVER} at {live.endpoint.url}"):
            folder.write(requests.HEALTH, live.await_health())

    def identify() -> None:
        seen = ask_identity(session)
        is_ours = seen.model_path == str(model.path) and model.is_unchanged()
        folder.write(identity.NAME, seen.model_copy(update={"sha256": model.identity.sha256 if is_ours else ""}))

    def store() -> None:
        folder.write(process.PROCESS, _observed(live, tracer))

    yield requests.HEALTH, health
    yield identity.NAME, identify
    yield adapters.NAME, lambda: folder.write(adapters.NAME, with_named(session, ask_adapters(session)))
    yield process.PLACEMENT, live.examine
    yield process.PLACEMENT, store
    if found := live.running.process():
        session = replace(session, pid=found.pid)
    yield from requests_for_answers(session, deep=session.recipe.witnesses.is_deep)
    yield from soak_requests(session)
    yield requests.HEALTH, live.running.check_alive
    yield process.PLACEMENT, store  # with the graphs of the later requests
