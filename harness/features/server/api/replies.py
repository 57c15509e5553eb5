"""Ask for a reply in each form that applications use: streamed, under a schema, and as a tool call."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from harness.features.server.checks import json_schema, streaming, tools
from harness.features.server.session import Session
from harness.parsers.server_answers import RequestError
from harness.programs.endpoint import BindingEndpoint
from harness.schema.server import Message, Props
from harness.schema.server_api import Completion, Constrained, Streamed, ToolUse

_TRIES = 3
_STREAM_TOKENS, _SCHEMA_TOKENS, _CALL_TOKENS = 24, 96, 128
# A cached prompt is computed in other batches, whose rounding may change the reply.
_REPEATABLE = {"cache_prompt": False, "top_k": 1}
_VARIABLES = "chat_template_kwargs"
_NO_THINKING = {_VARIABLES: {"enable_thinking": False}, "thinking_budget_tokens": 0}

_BEGUN_TAG = re.compile(r"[<\[][\w/|]{0,40}\Z")
_OFFER = {"tools": [tools.TOOL], "parallel_tool_calls": False, **_NO_THINKING}
_FORCE = {**_OFFER, "tool_choice": "required"}
_CALL_ID, _RESULT = "call00417", "umbrella"  # Mistral's templates want an id of nine letters and digits
_QUESTION: Message = {"role": "user", "content": "Open locker 417. Use the tool, and say nothing else."}
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": tools.FUNCTION, "arguments": tools.ARGUMENTS}}
_ANSWERED: tuple[Message, ...] = (
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL_ID, "name": tools.FUNCTION, "content": f'{{"holds": "{_RESULT}"}}'},
)


def _chat(
    session: Session, messages: Sequence[Message], tokens: int, fields: Mapping[str, object], stream: bool = False
) -> Completion:
    more = {"stream_options": {"include_usage": True}} if stream else {"verbose": True}
    try:
        return session.endpoint.chat(messages, tokens, session.recipe.run.seed, stream, fields={**fields, **more})
    except RequestError as error:
        if error.status != 400 or _VARIABLES not in fields:
            raise
    # Some settings of the server cannot go with the harness's own wish for no thinking.
    return _chat(session, messages, tokens, {key: fields[key] for key in fields if key != _VARIABLES}, stream)


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def ask_plain_and_streamed(session: Session) -> Streamed:
    is_binding = isinstance(session.endpoint, BindingEndpoint)
    tags = () if is_binding else streaming.reasoning_tags(session.endpoint.field(Props, "/props").chat_template)
    messages = [{"role": "user", "content": session.recipe.run.prompt}]
    plain, streamed = [], []
    for _ in range(_TRIES):
        plain.append(_chat(session, messages, _STREAM_TOKENS, _REPEATABLE))
        streamed.append(_chat(session, messages, _STREAM_TOKENS, _REPEATABLE, stream=True))
        seen = Streamed(
            plain_replies=tuple(plain), streamed_replies=tuple(streamed), template_tags=tags, has_usage=not is_binding
        )
        if streaming.agree(seen):
            break
    return seen


def ask_with_schema(session: Session) -> Constrained:
    form = {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": json_schema.SCHEMA}}
    if isinstance(session.endpoint, BindingEndpoint):
        form = {"type": "json_object", "schema": json_schema.SCHEMA}
    messages = [{"role": "user", "content": "Say hello."}]
    return Constrained(reply=_chat(session, messages, _SCHEMA_TOKENS, {"response_format": form, **_NO_THINKING}))


def use_a_tool(session: Session) -> ToolUse:
    caps = session.endpoint.field(Props, "/props").chat_template_caps
    seen = ToolUse(
        prompt_tokens=_prompt_tokens(session),
        claims_tools=caps.get("supports_tools") is True,
        claims_calls=caps.get("supports_tool_calls") is not False,
    )
    if not (tools.are_in_prompt(seen) and seen.claims_calls):
        return seen
    answered = session.endpoint.apply_template(_ANSWERED, _OFFER)
    result = {"shows_result": _RESULT in answered, "last_reply": _send_the_result(session)}
    return seen.model_copy(update=_force_a_call(session, answered) | result)


def _prompt_tokens(session: Session) -> tuple[int, int] | None:
    try:
        without, offered = (_chat(session, [_QUESTION], 1, fields).usage for fields in (_NO_THINKING, _FORCE))
    except RequestError as error:
        if "requires --jinja" not in str(error):
            raise
        return None
    if not (without and offered):
        raise RequestError("a reply has no `usage`", 200)
    return without[0], offered[0]


def _force_a_call(session: Session, answered: str) -> dict[str, object]:
    """A model may ramble before a forced call. Then the request begins the call for it, as the template writes one."""

    def ask(*messages: Message, stream: bool = False) -> Completion:
        return _chat(session, [_QUESTION, *messages], _CALL_TOKENS, _FORCE, stream)

    plain = ask()
    if tools.was_cut_off(plain) and (start := _start_of_a_call(session, answered)):
        begun = {"role": "assistant", "content": start}
        # Not every template and server can go on from there, and no application depends on it.
        with suppress(RequestError):
            if not tools.was_cut_off(helped := ask(begun)):
                return {"plain_reply": helped, "streamed_reply": ask(begun, stream=True), "was_begun": True}
    return {"plain_reply": plain, "streamed_reply": ask(stream=True)}


def _send_the_result(session: Session) -> Completion:
    try:
        return _chat(session, _ANSWERED, 4, _OFFER)
    except RequestError as error:
        if "model produced output that does not match" not in str(error):
            raise
        return _chat(session, _ANSWERED, 4, _FORCE)  # a weak model writes its template's format only under a grammar


def _start_of_a_call(session: Session, answered: str) -> str:
    """Return what the template writes between the question and the function's name."""
    asked = session.endpoint.apply_template([_QUESTION], _OFFER)
    shared = _BEGUN_TAG.sub("", answered[: shared_start(asked, answered)])  # two different tags may begin alike
    start, name, _ = answered.removeprefix(shared).partition(tools.FUNCTION)
    return start if name else ""
