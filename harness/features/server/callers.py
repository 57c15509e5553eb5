"""Learn a server's answers to a few prompts, then ask again: all at once, and with the prompt cache."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness.features.server.binding import note_binding
from harness.features.server.checks.callers import CACHE, CALLERS, differ
from harness.features.server.session import Requests, Session
from harness.parsers.server_answers import COMPLETION, read_continuation
from harness.programs.endpoint import BindingEndpoint
from harness.schema.recipe import CANARY_REPLY
from harness.schema.server import Continuation, Repeated

_CALLERS = 4
_TOKENS = 6
_ROUNDS = 2
_PASSWORDS = ("maple 4821 north", "river 9073 blue", "candle 1566 iron", "tiger 3390 glass", "Oslo 77 owl", "7 seas")
GREEDY = {"n_predict": _TOKENS, "n_probs": 10, "temperature": 0, "samplers": ["temperature"], "return_tokens": True}


def repeated_requests(session: Session) -> Requests:
    known: dict[tuple[int, ...], Continuation] = {}

    def at_once() -> None:
        with session.progress.step("Asking as several callers at once"):
            known.update(_distinct_answers(session))
            pool = ThreadPoolExecutor(_CALLERS)
            try:
                rounds = tuple(tuple(pool.map(partial(_ask, session), known)) for _ in range(_ROUNDS))
            finally:
                pool.shutdown(wait=False)  # after Ctrl-C, stopping the server ends the requests
        session.folder.write(CALLERS, Repeated(known=tuple(known.values()), rounds=rounds))

    def with_the_cache() -> None:
        # First each prompt follows one with which it shares only its start, then it follows itself.
        with session.progress.step("Comparing cached prompts with fresh ones"):
            pairs = [[_ask(session, prompt, cache=True) for _ in range(2)] for prompt in known]
        session.folder.write(CACHE, Repeated(known=tuple(known.values()), rounds=tuple(zip(*pairs, strict=True))))

    for name, ask in ((CALLERS, at_once), (CACHE, with_the_cache)):
        yield name, partial(note_binding, session, name) if isinstance(session.endpoint, BindingEndpoint) else ask


def _distinct_answers(session: Session) -> dict[tuple[int, ...], Continuation]:
    """Keep only prompts whose answers can be told apart."""
    known: dict[tuple[int, ...], Continuation] = {}
    for text in telling_prompts(session):
        answer = _ask(session, prompt := tuple(session.endpoint.tokenize(text, add_special=True)))
        if all(differ(other, answer) for other in known.values()):
            known[prompt] = answer
        if len(known) == _CALLERS:
            break
    return known


def telling_prompts(session: Session) -> Iterator[str]:
    """Each prompt's answer follows from an early part of it, which the model has to read from its own slot."""
    if session.model and session.model.is_canary:
        start = session.endpoint.apply_template([{"role": "user", "content": session.recipe.run.prompt}])
        yield from (start + CANARY_REPLY[:length] for length in range(len(CANARY_REPLY)))
    for password in _PASSWORDS:
        yield f"Remember this. The password is {password}. Again, the password is {password}. Again, the password is"
    # A model that cannot copy still continues different last words differently.
    yield from _PASSWORDS


def _ask(session: Session, prompt: Sequence[int], cache: bool = False) -> Continuation:
    text = session.endpoint.text(COMPLETION, {"prompt": prompt, "cache_prompt": cache, **GREEDY}, logged=False)
    return read_continuation(text, len(prompt))
