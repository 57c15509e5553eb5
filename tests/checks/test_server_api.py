"""The cases of the API's checks that a real server does not give on demand."""

from types import SimpleNamespace

import pytest

from harness import load_recipe
from harness.features.server.checks import callers, cancelling, draft, json_schema, prompt_cache, streaming, tools
from harness.schema.server import Continuation, Repeated
from harness.schema.server_api import (
    Completion,
    Constrained,
    Conversations,
    Departure,
    Departures,
    Drafting,
    Streamed,
    ToolUse,
    Turns,
)
from tests.support.evidence import InMemory

JUDGES = {
    Streamed: (streaming.NAME, streaming.check_streaming),
    Constrained: (json_schema.NAME, json_schema.check_json_schema),
    ToolUse: (tools.NAME, tools.check_tools),
    Conversations: (prompt_cache.NAME, prompt_cache.check_prompt_cache),
    Departures: (cancelling.NAME, cancelling.check_cancelling),
    Drafting: (draft.NAME, draft.check_draft),
    Repeated: (callers.CACHE, callers.check_cache),
}


def status(seen, evidence_format=6):
    name, judge = JUDGES[type(seen)]
    record = SimpleNamespace(kind="verify", recipe=load_recipe("cpu"), evidence_format=evidence_format)
    (outcome,) = judge(InMemory({name: seen}, {}, record))
    return outcome.check.status


def streams(plain, streamed, thinking="", **more):
    plain, streamed = (
        [Completion(t, thinking, "stop", usage=(9, 2), **more) for t in each] for each in (plain, streamed)
    )
    tags = streaming.reasoning_tags("{% if enable_thinking %}<think>{{ m['reasoning_content'] }}</think>")
    return Streamed(plain_replies=plain, streamed_replies=streamed, template_tags=tags)


def turns(shared, reused, had_other_callers=False):
    return Conversations(tries=[Turns(first=100, shared=shared, reused=reused, had_other_callers=had_other_callers)])


def left(first_seen, last_seen, seconds=5):
    return Departures(
        tries=[Departure(asked=100, first_seen=first_seen, last_seen=last_seen, is_freed=True, seconds=seconds)] * 3
    )


RAMBLING = Completion("Well, let me", "", "length")
CASES = {
    "another caller changed one reply": (streams("ab", "ca"), "pass"),
    "replies that never repeat": (streams("abc", "def"), "inconclusive"),
    "a tag after reasoning that was taken out": (streams(["a </think>"], ["a </think>"], "Hm"), "pass"),
    "reasoning that the prompt had opened": (streams(["Hm</think>a"], ["Hm</think>a"]), "fail"),
    "reasoning kept on purpose": (streams(["<think>a"], ["<think>a"], keeps_reasoning=True), "unavailable"),
    "thinking without end": (Constrained(reply=Completion("", "Hm", "length")), "unavailable"),
    "rambling in place of JSON": (Constrained(reply=RAMBLING), "fail"),
    "rambling before a call": (
        ToolUse(
            prompt_tokens=(9, 99), plain_reply=RAMBLING, streamed_reply=RAMBLING, last_reply=RAMBLING, shows_result=True
        ),
        "unavailable",
    ),
    "a result that is dropped": (
        ToolUse(prompt_tokens=(9, 99), plain_reply=RAMBLING, streamed_reply=RAMBLING, last_reply=RAMBLING),
        "fail",
    ),
    "no Jinja": (ToolUse(prompt_tokens=None), "unavailable"),
    "only the template's start is reused": (turns(95, 20), "fail"),
    "a template that rewrites": (turns(20, 20), "unavailable"),
    "a slot that others took": (turns(95, 0, had_other_callers=True), "inconclusive"),
    "a proxy that buffers": (left(None, 100), "unavailable"),
    "a slot that was never found": (left(None, None), "unavailable"),
    "a stream that was nearly over": (left(90, 100), "unavailable"),
    "a slow stream that goes on": (left(2, 100), "fail"),
    "a short stream on a busy host": (left(2, 100, seconds=0.1), "unavailable"),
    "n-grams with nothing to repeat": (Drafting(has_draft_model=False, kinds=["ngram-mod"]), "unavailable"),
    "a head that drafts nothing": (Drafting(has_draft_model=False, kinds=["draft-mtp"]), "fail"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_case(case):
    seen, wanted = CASES[case]
    assert status(seen) == wanted


def test_answers_that_reused_nothing_pass_only_in_an_earlier_releases_record():
    fresh = Continuation(text="a", choices=(), cached=0)
    seen = Repeated(known=[fresh], rounds=[[fresh]])
    assert (status(seen), status(seen, evidence_format=5)) == ("unavailable", "pass")
