"""`server.draft`: whether a server that should speculate drafts tokens, and how many of them it accepts."""

from collections.abc import Iterator

from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed, unavailable, undecided
from harness.schema.server_api import Drafting

NAME = "server.draft"


def has_a_floor(evidence: Evidence) -> bool:
    return recipe_of(evidence).expect.min_acceptance is not None


def speculates(seen: Drafting) -> bool:
    return bool(seen.has_draft_model or seen.kinds or seen.drafted)


def has_no_draft(evidence: Evidence) -> bool:
    """Whether the server was asked, and neither speculates nor should."""
    seen = evidence.read(NAME, Drafting)
    return seen is not None and not (speculates(seen) or has_a_floor(evidence))


def acceptance_of(evidence: Evidence) -> float | None:
    seen = evidence.read(NAME, Drafting)
    return round(seen.accepted / seen.drafted, 4) if seen and seen.drafted else None


def check_draft(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(NAME, Drafting)) is None or has_no_draft(evidence):
        return
    floor = recipe_of(evidence).expect.min_acceptance
    if seen.drafted:
        share = seen.accepted / seen.drafted
        detail = f"the server accepted {seen.accepted} of {seen.drafted} drafted tokens, {share:.0%}"
        if floor is not None and share < floor:
            hint = "Use a draft that was made for this model. If it was, compare another commit or backend."
            yield failed(NAME, "output", f"{detail}, and expect.min_acceptance is {floor:.0%}", hint)
        else:
            yield passed(NAME, detail)
    elif seen.kinds and not seen.has_draft_model and all(each.startswith("ngram") for each in seen.kinds):
        detail = f"{', '.join(seen.kinds)} drafts only where a text repeats itself, and drafted nothing here"
        yield (unavailable if floor is None else undecided)(NAME, detail)
    else:
        why = "it should speculate" if speculates(seen) else "expect.min_acceptance is set"
        hint = "Newer builds use a draft model only with --spec-type, such as draft-simple. Read the server's log."
        yield failed(NAME, "output", f"the server drafted no tokens, although {why}", hint)
