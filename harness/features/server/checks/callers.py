"""`server.callers` and `server.cache`: whether a prompt gets the answer that it got alone and uncached."""

from collections.abc import Iterator
from itertools import zip_longest

from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, failed, passed, unavailable, undecided
from harness.schema.server import Choice, Continuation, Repeated

CALLERS, CACHE = "server.callers", "server.cache"

# Another batch size means other kernels and other rounding. This is far above that, and far below another prompt.
_MOST_CHANGE = 0.35


def differ(known: Continuation, found: Continuation) -> bool:
    """Compare token by token. Where two tokens were nearly as likely either may win, and the rest says nothing."""
    for index, (ours, theirs) in enumerate(zip_longest(known.choices, found.choices)):
        if ours is None or theirs is None:
            return True
        if not (ours.likely and theirs.likely):  # speculative decoding gives probabilities for the first token only
            if ours.token != theirs.token:
                return index == 0
        elif _has_changed(ours, theirs):
            return True
        elif ours.token != theirs.token:
            return theirs.token not in ours.likely and ours.token not in theirs.likely
    return False


def _has_changed(ours: Choice, theirs: Choice) -> bool:
    """Whether a chosen token's probability has moved, or the other token won although it was far behind."""
    before, after = ([each.likely.get(token, 0) for token in (ours.token, theirs.token)] for each in (ours, theirs))
    return max(abs(before[0] - after[0]), abs(before[1] - after[1]), before[0] - before[1]) > _MOST_CHANGE


def check_callers(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(CALLERS, Repeated)) is None:
        return
    hint = "The server may mix up its slots. Try run.slots=1, another commit, or the other of -kvu and --no-kv-unified."
    if wrong := _wrong_answer(seen, f"among {len(seen.known)} callers at once", "alone"):
        yield failed(CALLERS, "output", wrong, hint)
    elif len(seen.known) < 2 or not seen.rounds:
        yield undecided(CALLERS, "the model gave every prompt the same answer, so mixed-up slots would not show")
    else:
        yield passed(CALLERS, f"{len(seen.known)} callers at once each got their own answer, {len(seen.rounds)} times")


def check_cache(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(CACHE, Repeated)) is None:
        return
    answers = [each for answers in seen.rounds for each in answers]
    hint = "The prompt cache may be stale. Try --no-cache-prompt, no --cache-reuse, or another commit."
    if wrong := _wrong_answer(seen, "with the prompt cache", "without it"):
        yield failed(CACHE, "output", wrong, hint)
    elif not answers:
        yield undecided(CACHE, "no prompt was repeated")
    elif reused := sum(each.cached > 0 for each in answers):
        yield passed(CACHE, f"{len(answers)} answers match fresh ones; {reused} of them used the prompt cache")
    else:
        outcome = unavailable if evidence.record.evidence_format >= 6 else passed
        yield outcome(CACHE, f"{len(answers)} answers match fresh ones; the server reused no prompt, though asked to")


def _wrong_answer(seen: Repeated, how: str, how_known: str) -> str | None:
    for answers in seen.rounds:
        for number, (known, found) in enumerate(zip(seen.known, answers, strict=True), start=1):
            if differ(known, found):
                owners = [index for index, other in enumerate(seen.known, start=1) if not differ(other, found)]
                whose = f", which is the answer to prompt {owners[0]}" if owners else ""
                got = "the same text with other probabilities" if found.text == known.text else f"{found.text!r:.60}"
                return f"prompt {number} got {known.text!r:.60} {how_known}, and {how} {got}{whose}"
    return None
