"""The requests that every server gets, whoever started it. Each function stores the server's answers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.checks import tokenizer
from harness.checks.server import adapters, chat, client, score, template
from harness.parsers.server_answers import NOT_OFFERED, RequestError
from harness.schema.server_observations import Adapter, Adapters, Identity, Meta, Props
from harness.steps.observe import tensor_table
from harness.steps.server.callers import repeated_requests
from harness.steps.server.scoring import score_held_out, try_client
from harness.steps.server.session import Requests, Session
from harness.steps.server.template import compare_template
from harness.steps.tokenizer import compare_tokens
from harness.system import files


def ask_identity(session: Session) -> Identity:
    props = session.endpoint.field(Props, "/props")
    return Identity(
        model_path=props.model_path,
        build_info=props.build_info,
        meta=session.endpoint.field(Meta, "/v1/models", at=["data", 0, "meta"]),
        tensor_bytes=sum(tensor_table(session.model).sizes.values()) if session.model else None,
    )


def ask_adapters(session: Session, examine: Callable[[Adapters], Adapters] = lambda seen: seen) -> None:
    """The model's hash says nothing of an adapter that changes its weights."""
    try:
        loaded = session.endpoint.field(tuple[Adapter, ...], "/lora-adapters")
    except RequestError as error:
        if error.status not in NOT_OFFERED:
            raise
        loaded = None
    named = {path: files.sha256(Path(path)) if Path(path).is_file() else None for path in session.inputs.adapters}
    session.folder.write(adapters.NAME, examine(Adapters(loaded=loaded, named=named)))


def requests_for_answers(session: Session, deep: bool = False) -> Requests:
    """Yield the requests that follow health, identity and placement, cheapest first."""
    settings = session.recipe.server
    if session.original:
        yield tokenizer.OF_SERVER, partial(_compare_tokenizer, session)
    yield template.NAME, partial(compare_template, session)
    yield chat.NAME, partial(_chat, session)
    if deep:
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
