"""The requests that applications send. They are short, because the model may be large and the server in use."""

from collections.abc import Callable
from functools import partial

from pydantic import BaseModel

from harness.checks.requests import is_too_long
from harness.features.server.api.cancelling import leave_streams
from harness.features.server.api.prompt_cache import converse
from harness.features.server.api.replies import ask_plain_and_streamed, ask_with_schema, use_a_tool
from harness.features.server.api.settings import ask_vectors as ask_vectors
from harness.features.server.api.settings import count_drafts
from harness.features.server.binding import note_binding
from harness.features.server.checks import cancelling, draft, json_schema, prompt_cache, streaming, tools
from harness.features.server.checks.row import gap_of
from harness.features.server.session import Requests, Session
from harness.parsers.server_answers import RequestError
from harness.programs.endpoint import BindingEndpoint
from harness.schema.server_api import Gap

Ask = Callable[[Session], BaseModel]

_OF_A_CHAT: dict[str, Ask] = {
    streaming.NAME: ask_plain_and_streamed,
    json_schema.NAME: ask_with_schema,
    tools.NAME: use_a_tool,
    prompt_cache.NAME: converse,
}
_OF_ANY_TEXT: dict[str, Ask] = {cancelling.NAME: leave_streams, draft.NAME: count_drafts}
_NOT_OF_THE_BINDING = (tools.NAME, prompt_cache.NAME, cancelling.NAME, draft.NAME)


def api_requests(session: Session) -> Requests:
    workload = session.workload
    asks = (_OF_A_CHAT if workload.uses_template else {}) | (_OF_ANY_TEXT if workload.generates else {})
    for name, ask in asks.items():
        if why := session.recipe.server and session.recipe.server.why_unchecked(name):
            yield name, partial(session.folder.write, gap_of(name), Gap(gap=why))
        elif isinstance(session.endpoint, BindingEndpoint) and name in _NOT_OF_THE_BINDING:
            yield name, partial(note_binding, session, name)
        else:
            yield name, partial(_store, session, name, ask)


def _store(session: Session, name: str, ask: Ask) -> None:
    try:
        with session.progress.step(f"Sending the requests of {name}"):
            session.folder.write(name, ask(session))
    except RequestError as error:
        if not is_too_long(str(error)):
            raise
        session.folder.write(gap_of(name), Gap(gap=f"the server's context is too small for this check: {error}"))
