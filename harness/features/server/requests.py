"""The requests that every server gets, whoever started it. Each function stores the server's answers."""

from functools import partial
from pathlib import Path

from harness.features.originals.checks import tokenizer
from harness.features.originals.tokenizer import compare_tokens
from harness.features.server.api import api_requests, ask_vectors
from harness.features.server.callers import repeated_requests
from harness.features.server.checks import chat, client, score, template, workloads
from harness.features.server.scoring import score_held_out, try_client
from harness.features.server.session import Requests, Session
from harness.features.server.template import compare_template
from harness.parsers.server_answers import NOT_OFFERED, RequestError
from harness.processes.observe import tensor_table
from harness.processes.requests import ask
from harness.processes.workloads import prompt_for
from harness.programs.endpoint import BindingEndpoint
from harness.schema.model import Workload
from harness.schema.server import Adapter, Adapters, Identity, Meta, Props, Served
from harness.system import files


def ask_identity(session: Session) -> Identity:
    props = session.endpoint.field(Props, "/props")
    return Identity(
        model_path=props.model_path,
        build_info=props.build_info,
        meta=session.endpoint.field(Meta, "/v1/models", at=["data", 0, "meta"]),
        tensor_bytes=sum(tensor_table(session.model).sizes.values()) if session.model else None,
    )


def ask_adapters(session: Session) -> tuple[Adapter, ...] | None:
    """The model's hash says nothing of an adapter that changes its weights."""
    try:
        return session.endpoint.field(tuple[Adapter, ...], "/lora-adapters")
    except RequestError as error:
        if error.status not in NOT_OFFERED:
            raise
        return None


def with_named(session: Session, loaded: tuple[Adapter, ...] | None) -> Adapters:
    listed = [(each.path, each.scale) for each in session.inputs.extras if each.role == "adapter"]
    listed += [(str(each.model.path), each.scale) for each in session.extras if each.role == "adapter"]
    named = {path: files.sha256(Path(path)) if Path(path).is_file() else None for path, _ in listed}
    return Adapters(loaded=loaded, named=named, scales={path: scale for path, scale in listed if scale is not None})


def requests_for_answers(session: Session, deep: bool = False) -> Requests:
    """Yield the requests that follow health, identity and placement, cheapest first."""
    settings = session.recipe.server
    if session.original:
        yield tokenizer.OF_SERVER, partial(_compare_tokenizer, session)
    if session.workload.uses_template:
        yield template.NAME, partial(compare_template, session)
        yield chat.NAME, partial(_chat, session)
    workload = Workload.VISION if session.workload is Workload.CHAT else session.workload
    yield workloads.name_of(workload), partial(_ask_workload, session, workload)
    yield from api_requests(session)
    if deep and workload.generates:
        yield from repeated_requests(session)
    if settings and settings.client:
        yield client.NAME, partial(try_client, session, settings)
    if settings and settings.held_out:
        yield score.NAME, partial(score_held_out, session, settings, settings.held_out)


def _compare_tokenizer(session: Session) -> None:
    assert session.original
    session.folder.write(tokenizer.OF_SERVER, compare_tokens(session.original, session.endpoint.tokenize))


def _chat(session: Session) -> None:
    """The endpoint stores these requests, which the check reads in this order."""
    run, endpoint = session.recipe.run, session.endpoint
    before = endpoint.exact_tokens_counted()
    for stream in (False, True):
        endpoint.chat([{"role": "user", "content": run.prompt}], run.tokens, run.seed, stream)
    if before is not None:
        endpoint.tokens_counted()


def _ask_workload(session: Session, workload: Workload) -> None:
    if workload is not session.workload and not _takes_images(session):
        return
    run, reply = session.recipe.run, ""
    if workload is Workload.COMPLETION:
        body = {"prompt": prompt_for(workload, run), "max_tokens": run.tokens, "temperature": 0, "seed": run.seed}
        reply = session.endpoint.field(str, "/v1/completions", body, ["choices", 0, "text"]).strip()
    with session.progress.step(f"Sending the {workload} requests"):
        answers = ask(session.endpoint, workload)
        vectors = ask_vectors(session) if workload is Workload.EMBEDDING else None
    session.folder.write(workloads.name_of(workload), Served(reply=reply, answers=answers, vectors=vectors))


def _takes_images(session: Session) -> bool:
    return (
        not isinstance(session.endpoint, BindingEndpoint)
        and session.endpoint.field(Props, "/props").modalities.get("vision") is True
    )
