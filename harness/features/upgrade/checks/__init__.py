"""The `compare.*` checks, one for each part, and `production`, with which `verify` holds a recipe to a pin."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from harness.checks.evidence import Evidence
from harness.checks.other_run import judge_other_run
from harness.checks.outcome import Outcome, failed, passed, unavailable, undecided
from harness.checks.scope import CheckRule, Scope
from harness.features.upgrade.checks import interface, outputs
from harness.features.upgrade.checks.purpose import Purpose, differences_on_purpose
from harness.schema.deployment import OtherRun
from harness.schema.recipe import Part
from harness.schema.record import Record
from harness.schema.results import FailureClass
from harness.schema.upgrade import OF_A_SERVER, Answers, Change, Side

A, B, PRODUCTION = "a.side", "b.side", "production"


class _Finder(NamedTuple):
    part: Part
    find: Callable[[Side, Side], Iterator[Change]]
    needs: str | None
    """The field of `Answers` that both sides must have."""
    excused_by: tuple[Purpose, ...]


_OF_PROMPTS: tuple[Purpose, ...] = ("model", "other")
_OF_NUMBERS: tuple[Purpose, ...] = (*_OF_PROMPTS, "tuning")
_FINDERS = (
    _Finder("flags", interface.flag_changes, None, ()),
    _Finder("defaults", interface.help_changes, None, ()),
    _Finder("defaults", interface.props_changes, "props", (*_OF_NUMBERS, "backend")),
    _Finder("api", interface.api_changes, None, _OF_PROMPTS),
    _Finder("tokens", outputs.token_changes, "tokens", _OF_PROMPTS),
    _Finder("logits", outputs.logit_changes, "likely", _OF_NUMBERS),
    _Finder("embeddings", outputs.vector_changes, "vectors", _OF_NUMBERS),
    _Finder("held_out", outputs.reply_changes, "replies", _OF_NUMBERS),
    _Finder("memory", outputs.memory_changes, None, (*_OF_NUMBERS, "backend")),
)
_CLASSES: dict[Part, FailureClass] = {"flags": "usage", "defaults": "usage", "memory": "allocation"}
_ON_PURPOSE = "A and B differ on purpose, in "


def _sides(evidence: Evidence) -> tuple[Side, Side] | None:
    a, b = evidence.read(A, Side), evidence.read(B, Side)
    return (a, b) if a and b else None


def changes_of(evidence: Evidence) -> tuple[Change, ...]:
    record, sides = evidence.record, _sides(evidence)
    if not (sides and record.comparison and all(side.answers for side in sides)):
        return ()
    on_purpose, found = list(differences_on_purpose(*sides)), []
    for finder in _FINDERS:
        if finder.part in record.comparison.parts and _has_answers(finder, sides):
            keys = ", ".join(key for key, purpose in on_purpose if purpose in finder.excused_by)
            found += [_excused(each, keys and _ON_PURPOSE + keys, record) for each in finder.find(*sides)]
    return tuple(found)


def _has_answers(finder: _Finder, sides: tuple[Side, Side]) -> bool:
    return not finder.needs or all(getattr(side.answers, finder.needs) for side in sides)


def _excused(change: Change, purpose: str, record: Record) -> Change:
    accepted = next((each for each in record.accepted if is_named(change.name, each.change)), None)
    excuse = change.blocks and (purpose or (accepted and f"accepted: {accepted.reason}"))
    return change.model_copy(update={"blocks": False, "excuse": excuse}) if excuse else change


def is_named(name: str, pattern: str) -> bool:
    """A name also stands for all the changes below it."""
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*") + r"(\..*)?", name, re.DOTALL))


def _check_part(part: Part, scope: Scope) -> Iterator[Outcome]:
    if not (sides := _sides(scope)):
        return
    name, own = f"compare.{part}", [each for each in scope.once(changes_of) if each.part == part]
    errors = [
        f"{who}'s server failed: {s.answers.error}"
        for who, s in zip("AB", sides, strict=True)
        if s.answers and s.answers.error
    ]
    if blocking := [each for each in own if each.blocks]:
        class_ = "placement" if blocking[0].name == "memory.offload" else _CLASSES.get(part, "output")
        yield failed(name, class_, blocking[0].summary, blocking[0].hint)
    elif not all(side.answers for side in sides):
        yield unavailable(name, "it needs a llama-server on both sides that can run the model")
    elif errors and part != "flags":
        yield undecided(name, errors[0])
    elif excuses := [each.excuse for each in own if each.excuse and each.excuse.startswith(_ON_PURPOSE)]:
        yield unavailable(name, excuses[0])
    elif part == "held_out" and all(each.right is None for each in (sides[0].answers or Answers()).replies.values()):
        return  # without a held-out set the reply to the prompt is shown, and not judged
    elif all(_has_answers(each, sides) for each in _FINDERS if each.part == part):
        yield passed(name, "; ".join(each.summary for each in own[:1]) or "no change")
    elif part == "logits" and not (sides[0].answers or Answers()).vectors:
        yield unavailable(name, "a server gave no probabilities")


def _row(part: Part) -> CheckRule:
    def applies(scope: Scope) -> bool:
        return bool(scope.record.comparison and part in scope.record.comparison.parts)

    def may_not_suit_the_model(scope: Scope) -> bool:
        return _sides(scope) is not None and part in ("logits", "embeddings", "held_out")

    return CheckRule(f"compare.{part}", "compare", partial(_check_part, part), applies, may_not_suit_the_model, since=6)


def _check_production(scope: Scope) -> Iterator[Outcome]:
    if run := scope.read(PRODUCTION, OtherRun):
        yield judge_other_run(PRODUCTION, run, f"nothing blocks the move; see {run.record}").about("against production")
        if run.verdict == "pass" and run.not_checked:
            yield unavailable(PRODUCTION, f"{', '.join(run.not_checked)} could not be checked")


ROWS = tuple(map(_row, OF_A_SERVER))
AGAINST_PRODUCTION = CheckRule(
    PRODUCTION,
    "compare",
    _check_production,
    lambda scope: scope.verifies and scope.recipe.compare and scope.recipe.compare.against,
    since=6,
)
