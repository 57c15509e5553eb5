"""Hold a conversation as an ordinary client does, which says nothing of the cache."""

import secrets
from collections.abc import Sequence

from harness.checks.requests import is_too_long
from harness.features.server.api.replies import shared_start
from harness.features.server.checks import prompt_cache
from harness.features.server.session import Session
from harness.parsers.server_answers import RequestError
from harness.programs.endpoint import Endpoint
from harness.schema.server import Message
from harness.schema.server_api import Conversations, Turns

# Another caller can spoil a try. The last is for a model whose only checkpoint lies a batch before the prompt's end.
_TOKENS_OF_TRIES = (96, 96, 1200)
_SENTENCE = " The ferry leaves the harbour at nine."


def converse(session: Session) -> Conversations:
    tries: list[Turns] = []
    per_sentence = max(1, len(session.endpoint.tokenize(_SENTENCE)))
    for tokens in _TOKENS_OF_TRIES:
        try:
            tries.append(turns := _two_turns(session, _SENTENCE * (tokens // per_sentence + 1)))
        except RequestError as error:
            if tries and is_too_long(str(error)):
                break
            raise
        if prompt_cache.is_reused(turns) or prompt_cache.is_off_on_purpose(session.recipe):
            break
    return Conversations(tries=tuple(tries))


def _two_turns(session: Session, text: str) -> Turns:
    """The text is in an earlier message, because some models can go back only to the start of the last one."""
    endpoint, seed = session.endpoint, session.recipe.run.seed
    first = [
        {"role": "user", "content": f"Note {secrets.token_hex(3)}.{text}"},  # which no earlier run has left behind
        {"role": "assistant", "content": "Noted."},
        {"role": "user", "content": "Say when."},
    ]
    said = endpoint.chat(first, 4, seed)
    second = [*first, {"role": "assistant", "content": said.text or "Nine."}, {"role": "user", "content": "Thanks."}]
    reused = endpoint.chat(second, 1, seed).cached
    if reused is None:
        raise RequestError("a reply has neither `timings` nor `cached_tokens`", 200)
    is_busy = any(each.is_processing for each in endpoint.slots() or ())
    before, after = _tokens(endpoint, first), _tokens(endpoint, second)
    return Turns(first=len(before), shared=shared_start(before, after), reused=reused, had_other_callers=is_busy)


def _tokens(endpoint: Endpoint, messages: Sequence[Message]) -> list[int]:
    return endpoint.tokenize(endpoint.apply_template(messages), add_special=True)
