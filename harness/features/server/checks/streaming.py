"""`server.streaming`: whether the chunks of a stream add up to the plain reply."""

import re
from collections.abc import Iterator
from itertools import product

from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, failed, passed, unavailable, undecided
from harness.parsers.server_answers import REQUESTS
from harness.schema.server_api import Completion, Streamed

NAME = "server.streaming"

_TAG = re.compile(r"[<\[][\w/|:]{0,20}(?:think|thought|reasoning|channel)[\w|]{0,20}[>\]]", re.IGNORECASE)
_HINT = f"Suspect a proxy in front of the server, then try another commit. {REQUESTS} has both replies."


def reasoning_tags(template: str) -> tuple[str, ...]:
    return tuple(sorted(set(_TAG.findall(template))))


def agree(seen: Streamed) -> bool:
    """Other callers change the rounding, and with it a reply. So any of the plain ones will do."""
    return any(not _difference(*pair, seen.has_usage) for pair in product(seen.plain_replies, seen.streamed_replies))


def check_streaming(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(NAME, Streamed)) and seen.plain_replies and seen.streamed_replies:
        yield _judge(seen)


def _judge(seen: Streamed) -> Outcome:
    plain, streamed = seen.plain_replies[-1], seen.streamed_replies[-1]
    for how, reply in (("plain", plain), ("streamed", streamed)):
        if not reply.finish_reason or (seen.has_usage and not reply.usage):
            lacking = "usage" if reply.finish_reason else "finish_reason"
            return failed(NAME, "output", f"the {how} reply has no {lacking}", _HINT)
        if tag := _leaked_tag(reply, seen.template_tags):
            if plain.keeps_reasoning:
                return unavailable(NAME, f"the server's --reasoning-format leaves {tag} and the reasoning in `content`")
            hint = "Check --reasoning-format and --jinja, and that this build knows the chat template."
            return failed(NAME, "output", f"the {how} reply has reasoning in `content`: {reply.text!r:.80}", hint)
    if agree(seen):
        parts = "text, finish_reason and usage" if seen.has_usage else "text and finish_reason"
        apart = "; its reasoning stays out of `content`" if plain.thinking else ""
        return passed(NAME, f"the chunks add up to the plain reply's {parts}{apart}")
    if len({(each.text, each.thinking) for each in seen.plain_replies}) > 1:
        return undecided(NAME, "the plain reply changes by itself at temperature 0, and no stream matched one")
    return failed(NAME, "output", _difference(plain, streamed, seen.has_usage), _HINT)


def _leaked_tag(reply: Completion, tags: tuple[str, ...]) -> str | None:
    """After reasoning that was taken out, a weak model may well write a tag again."""
    return next((tag for tag in tags if (reply.text.startswith(tag) if reply.thinking else tag in reply.text)), None)


def _difference(plain: Completion, streamed: Completion, has_usage: bool) -> str:
    ours, theirs = (
        {
            # A stream holds back a character that the limit of tokens has cut.
            "text": each.text.rstrip("\ufffd").rstrip(),
            "reasoning": each.thinking.rstrip("\ufffd").rstrip(),
            "finish_reason": each.finish_reason,
            "usage": has_usage and each.usage,
        }
        for each in (plain, streamed)
    )
    part = next((name for name in ours if ours[name] != theirs[name]), None)
    return f"the stream's {part} is {theirs[part]!r:.100}, and the plain reply's {ours[part]!r:.100}" if part else ""
