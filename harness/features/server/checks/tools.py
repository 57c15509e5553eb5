"""`server.tools`: whether tools reach the prompt, a forced call comes back as one, and its result can be sent."""

import json
from collections.abc import Iterator

from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed, unavailable, undecided
from harness.parsers.answers import as_json
from harness.parsers.server_answers import REQUESTS
from harness.schema.server_api import Completion, ToolUse

NAME = "server.tools"

# One value fits, so that any model ends. It is a number, because some formats leave the text of a string free.
FUNCTION, ARGUMENTS = "open_locker", json.dumps({"number": 417})
TOOL = {
    "type": "function",
    "function": {
        "name": FUNCTION,
        "description": "Open a locker.",
        "parameters": {
            "type": "object",
            "properties": {"number": {"type": "integer", "enum": [417], "description": "Its number."}},
            "required": ["number"],
            "additionalProperties": False,
        },
    },
}
LACKS = _REFUSED, _DROPPED, _NO_CALLS = (
    "the server refuses tools, because it runs without --jinja",
    "the chat template has no tools, so the server drops them in silence",
    "the chat template lists tools, but has no place for their calls",
)
_HINT = f"Suspect a proxy in front of the server, then the chat template and the commit. See {REQUESTS}."


def are_in_prompt(seen: ToolUse) -> bool:
    return seen.prompt_tokens is not None and seen.prompt_tokens[1] > seen.prompt_tokens[0]


def was_cut_off(reply: Completion) -> bool:
    """Whether the tokens ran out before a call was whole. A model may say anything before a forced call."""
    is_whole = len(reply.calls) > 1 or any(as_json(each["arguments"]) not in (None, "{}") for each in reply.calls)
    return reply.finish_reason == "length" and not is_whole


def check_tools(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(NAME, ToolUse)) is None:
        return
    is_expected = recipe_of(evidence).expect.tools
    if lack := _lack(seen):
        hint = "Serve a chat template that has tools, with --jinja and --chat-template-file."
        yield (
            failed(NAME, "output", f"{lack}, and expect.tools is set", hint) if is_expected else unavailable(NAME, lack)
        )
    elif not are_in_prompt(seen):
        yield failed(NAME, "output", "the chat template takes tools, but they do not reach the prompt", _HINT)
    elif seen.plain_reply and seen.streamed_reply and seen.last_reply:
        replies = {"plain": seen.plain_reply, "streamed": seen.streamed_reply}
        if fault := next(_faults(seen, replies, seen.last_reply), None):
            yield failed(NAME, "output", fault, _HINT)
        elif any(map(was_cut_off, replies.values())):
            detail = "tools and their results reach the prompt, but the model did not get to the end of a forced call"
            yield (undecided if is_expected else unavailable)(NAME, detail)
        else:
            begun = "; the request began the call, because the model did not" if seen.was_begun else ""
            yield passed(NAME, f"a forced call came back, plain and streamed, and its result was taken{begun}")


def _lack(seen: ToolUse) -> str | None:
    if seen.prompt_tokens is None:
        return _REFUSED
    if not are_in_prompt(seen):
        return None if seen.claims_tools else _DROPPED
    return None if seen.claims_calls else _NO_CALLS


def _faults(seen: ToolUse, replies: dict[str, Completion], last: Completion) -> Iterator[str]:
    for how, reply in replies.items():
        if fault := not was_cut_off(reply) and _fault_of_call(reply):
            yield f"the {how} reply to a forced call {fault}"
    if len({bool(each.calls) for each in replies.values()}) > 1 and seen.was_begun:
        yield "only one of the plain and the streamed reply has the forced call in `tool_calls`"
    if not seen.shows_result:
        yield "a tool's result does not reach the prompt"
    if not last.finish_reason:
        yield "the reply to a tool's result has no end"


def _fault_of_call(reply: Completion) -> str | None:
    if not reply.calls:
        return f"has no `tool_calls`, and says {reply.text!r:.100}"
    # A weak model may repeat the call until it is cut off.
    whole = reply.calls[:1] if reply.finish_reason == "length" else reply.calls
    if wrong := [each for each in whole if not _fits(each)]:
        return f"does not fit the tool's schema: {wrong[0]['name']!r:.40} with {wrong[0]['arguments']!r:.80}"
    if not all(reply.call_ids):
        return "gives the call no `id`"
    return None if reply.finish_reason in ("tool_calls", "length") else f"ends with {reply.finish_reason!r:.30}"


def _fits(call: dict[str, str]) -> bool:
    return call["name"] == FUNCTION and as_json(call["arguments"]) == ARGUMENTS
