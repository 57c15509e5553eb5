"""The `compare.*` checks, one for each part, and `production`, with which `verify` holds a recipe to a pin."""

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
from harness.schema.upgrade import OF_A_SERVER, Answers, Change, Side, is_named

A, B, PRODUCTION = "a.side", "b.side", "production"


class _Finder(NamedTuple):
    part: Part
    find: Callable[[Side, Side], Iterator[Change]]
    needs: str | None
    """The field of `Answers` that it compares."""
    excused_by: tuple[Purpose, ...] | None


_OF_PROMPTS: tuple[Purpose, ...] = ("model", "prompts")
_OF_NUMBERS: tuple[Purpose, ...] = (*_OF_PROMPTS, "numbers")
_FINDERS = (
    _Finder("flags", interface.flag_changes, None, None),
    _Finder("defaults", interface.help_changes, None, None),
    _Finder("defaults", partial(interface.props_changes, interface.SIZES), "props", ("model", "numbers", "backend")),
    _Finder("defaults", partial(interface.props_changes, interface.SAMPLING), "props", ("model",)),
    _Finder("api", interface.answer_changes, None, ("model",)),
    _Finder("api", interface.endpoint_changes, None, ("model", "endpoints")),
    _Finder("api", interface.check_changes, None, (*_OF_PROMPTS, "endpoints")),
    _Finder("tokens", outputs.token_changes, "tokens", _OF_PROMPTS),
    _Finder("logits", outputs.logit_changes, "likely", _OF_NUMBERS),
    _Finder("embeddings", outputs.vector_changes, "vectors", _OF_NUMBERS),
    _Finder("held_out", outputs.reply_changes, "replies", (*_OF_NUMBERS, "replies")),
    _Finder("memory", outputs.memory_changes, None, ("model", "numbers", "backend")),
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
    (a, b), found = sides, list[Change]()
    on_purpose = list(differences_on_purpose(a, b))
    for finder in (each for each in _FINDERS if each.part in record.comparison.parts):
        by = finder.excused_by
        keys = ", ".join(key for key, purpose in on_purpose if by and (purpose in by or a.binaries == b.binaries))
        found += [_excused(each, keys and _ON_PURPOSE + keys, record, b) for each in _find(finder, a, b)]
    return tuple(found)


def _find(finder: _Finder, a: Side, b: Side) -> Iterator[Change]:
    old, new = (not finder.needs or getattr(side.answers, finder.needs) for side in (a, b))
    if old and new:
        yield from finder.find(a, b)
    elif old and not (b.answers and b.answers.error):
        yield Change(
            name=finder.part, summary=f"B gives no {finder.part}, where A does", blocks=True, hint="Read b.log."
        )


def _excused(change: Change, purpose: str, record: Record, b: Side) -> Change:
    """A rejected flag cannot be accepted, because the server would not start."""
    accepted = next((each for each in record.accepted if is_named(change.name, each.change)), None)
    is_rejected = b.options and change.name.removeprefix("flags.") in b.options.rejected
    excuse = change.blocks and not is_rejected and (purpose or (accepted and f"accepted: {accepted.reason}"))
    return change.model_copy(update={"blocks": False, "excuse": excuse}) if excuse else change


def _check_part(part: Part, scope: Scope) -> Iterator[Outcome]:
    if not ((sides := _sides(scope)) and (comparison := scope.record.comparison)):
        return
    name, own = f"compare.{part}", [each for each in scope.once(changes_of) if each.part == part]
    excuses = [each.excuse for each in own if each.excuse and each.excuse.startswith(_ON_PURPOSE)]
    if blocking := [each for each in own if each.blocks]:
        class_ = "placement" if blocking[0].name == "memory.offload" else _CLASSES.get(part, "output")
        yield failed(name, class_, blocking[0].summary, blocking[0].hint)
    elif not ((answers := sides[0].answers) and sides[1].answers):
        yield unavailable(name, "it needs a llama-server on both sides that can run the model")
    elif doubt := next(_doubts(part, *sides), None):
        yield undecided(name, doubt)
    elif gap := next(iter(excuses), None) or next(_gaps(part, *sides), None):
        yield unavailable(name, gap)
    elif not (why := _why_unsuited(part, answers)):
        yield passed(name, "; ".join(each.summary for each in own[:1]) or "no change")
    elif not set(OF_A_SERVER) <= set(comparison.parts):  # it was asked for by name
        yield unavailable(name, why)


def _doubts(part: Part, a: Side, b: Side) -> Iterator[str]:
    for who, side in zip("AB", (a, b), strict=True):
        if part != "flags" and side.answers and side.answers.error:
            yield f"{who}'s server failed: {side.answers.error}"
    decided = {each.name for each in a.checks if each.status == "pass"}
    for check in b.checks if part == "api" else ():
        if check.status == "inconclusive" and check.name in decided:
            yield f"{check.name} is undecided on B: {check.detail}"


def _gaps(part: Part, a: Side, b: Side) -> Iterator[str]:
    old, new = (side.answers or Answers() for side in (a, b))
    if part == "logits" and old.sequence and not old.likely:
        yield "A's server gave no probabilities"
    if part == "logits" and 2 * len(old.likely.keys() & new.likely.keys()) < len(old.likely):
        yield "B gave probabilities at fewer than half of A's places"
    if part == "held_out" and (unpaired := len(old.replies) - len(outputs.paired_replies(old, new))):
        yield f"B was not asked {unpaired} of A's {len(old.replies)} rows"
    if part == "memory" and not (old.host_bytes and new.host_bytes):
        yield "the host memory of a server could not be measured"
    has_gpu = any(not each.software for side in (a, b) for each in side.offload.devices)
    if part == "memory" and has_gpu and not (old.device_bytes and new.device_bytes):
        yield "no driver gave the device's memory for both sides"
    failing = [{each.name for each in side.checks if each.status == "fail"} for side in (a, b)]
    for name in sorted(failing[0] & failing[1]) if part == "api" else ():
        yield f"both sides fail {name}, so the server's later checks did not run"


def _why_unsuited(part: Part, answers: Answers) -> str | None:
    unsuited = {
        "logits": not answers.likely and "the model generates no text",
        "embeddings": not answers.vectors and "the model gives no embeddings or scores",
        "held_out": all(each.right is None for each in answers.replies.values())
        and "the recipe has no server.held_out",
    }
    return unsuited.get(part) or None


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
