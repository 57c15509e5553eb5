"""A server's answers are untrusted: each is read, or refused as a failed request."""

import json
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.parsers.server_answers import RequestError, read_completion, read_drafting, read_slots

CALL = {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{}"}}
MESSAGE = {"content": "a", "reasoning_content": "b", "tool_calls": [CALL]}
ANSWER = {
    "choices": [{"finish_reason": "stop", "message": MESSAGE, "delta": MESSAGE}],
    "usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}},
    "timings": {"prompt_n": 5, "draft_n": 3, "draft_n_accepted": 1},
    "generation_settings": {"speculative.types": "none,draft-simple"},
    "__verbose": {"generation_settings": {"reasoning_format": "none", "grammar": "root"}},
}
SLOTS = [{"n_ctx": 8, "is_processing": True, "params": {"seed": 1}, "next_token": [{"n_decoded": 2}]}]
JUNK = st.sampled_from([None, True, -1, 1e400, float("nan"), "", "\ud800", [], [[]], [None], {}, {"a": 1}])


def stream(*events):
    return "".join(f"data: {each}\n\n" for each in [*events, "[DONE]"])


def damaged(value):
    """The value, with junk in place of one of its parts."""
    if isinstance(value, dict):
        return JUNK | st.one_of(
            [damaged(part).map(lambda new, key=key: value | {key: new}) for key, part in value.items()]
        )
    return JUNK | damaged(value[0]).map(lambda new: [new]) if isinstance(value, list) else JUNK


@pytest.mark.parametrize(
    ("read", "sound"),
    [
        (partial(read_completion, stream=False), ANSWER),
        (lambda text: read_completion(stream(text), stream=True), ANSWER),
        (read_drafting, ANSWER),
        (read_slots, SLOTS),
    ],
)
@given(data=st.data())
def test_a_damaged_answer_is_read_or_refused(read, sound, data):
    assert read(json.dumps(sound))
    with suppress(RequestError):
        assert "\\ud800" not in repr(read(json.dumps(data.draw(damaged(sound)))))


@given(st.text("abc{}", min_size=1), st.integers(0, 9))
def test_the_pieces_of_streamed_calls_add_up(arguments, cut):
    pieces = [
        {"index": 0, "id": "one", "function": {"name": "f", "arguments": arguments[:cut]}},
        {"index": 1, "id": "two", "function": {"name": "g"}},
        {"index": 0, "function": {"arguments": arguments[cut:]}},
    ]
    events = [{"choices": [{"delta": {"tool_calls": [each]}}]} for each in pieces]
    reply = read_completion(stream(*map(json.dumps, [*events, {"choices": [], "usage": ANSWER["usage"]}])), stream=True)
    assert reply.calls == ({"name": "f", "arguments": arguments}, {"name": "g", "arguments": "{}"})
    assert (reply.call_ids, reply.usage, reply.cached) == (("one", "two"), (9, 2), 4)
