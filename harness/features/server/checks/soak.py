"""`server.soak` and its parts: whether a server stays up, right, level in memory and fast under mixed traffic."""

import math
from collections.abc import Callable, Iterator

from harness.checks import requests
from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, failed, passed, unavailable, undecided
from harness.checks.retrieval import centred
from harness.checks.scope import CheckRule, Scope
from harness.features.server.checks.callers import differ
from harness.features.server.checks.soak_trends import LONGER, judge_memory, judge_speed
from harness.schema.server import Continuation, FailedRequest, Health
from harness.schema.soak import Soak, SoakSettings
from harness.schema.soak_evidence import Answer, Soaked, Stall

NAME = "server.soak"
ANSWERS, MEMORY, DEVICE, SPEED = (f"{NAME}.{part}" for part in ("answers", "memory", "device_memory", "speed"))

_MOST_DISTANCE = 0.2  # a cosine of 0.98


def soak_of(evidence: Evidence) -> Soak | None:
    seen = evidence.read(NAME, Soaked)
    return seen.measured if seen else None


def has_changed(known: Answer, found: Answer) -> bool:
    if isinstance(known, Continuation) and isinstance(found, Continuation):
        return differ(known, found)
    if isinstance(known, Continuation) or isinstance(found, Continuation) or len(known) != len(found):
        return True
    return math.dist(known, found) > _MOST_DISTANCE * math.hypot(*centred(known))


def check_traffic(scope: Scope) -> Iterator[Outcome]:
    seen, settings = scope.read(NAME, Soaked), _settings(scope)
    request = scope.read(requests.FAILED_REQUEST, FailedRequest)
    if request and request.check == NAME:
        when = f"after {seen.measured.seconds:.0f} s and {seen.measured.requests} requests" if seen else "at the start"
        yield _explain(scope, request, seen.stall if seen else None).about(when)
    elif seen and settings:
        yield _judge_traffic(seen, settings)
    elif (health := scope.read(requests.HEALTH, Health)) and health.is_binding:
        yield undecided(NAME, "a soak needs llama-server's own endpoints, which llama-cpp-python's server lacks")


def _explain(scope: Scope, request: FailedRequest, stall: Stall | None) -> Outcome:
    hint = "Read the end of the server's log, and try another commit. The same run.seed sends the same requests."
    if request.exit_status is not None or request.flooded:
        return requests.explain_request(scope, request)
    if stall:
        return failed(NAME, "timeout", _describe(stall), hint)
    if request.http_status not in (None, 401, 403) and not requests.is_too_long(request.error):
        slower = "Lower server.soak.rate or server.soak.callers."
        return failed(
            NAME, "output", f"a request failed: {request.error}", slower if request.http_status == 429 else hint
        )
    return requests.explain_request(scope, request)


def _describe(stall: Stall) -> str:
    if stall.tokens:
        return f"slot {stall.slot} is not freed: its request is over, and it goes on generating ({stall.tokens} tokens)"
    if stall.slot is not None:
        return f"slot {stall.slot} is not freed: it has stayed busy for {stall.seconds:.0f} s with nothing to do"
    slots = {True: ", and /slots shows no progress", False: ", and /slots is silent too", None: ""}[stall.slots_answer]
    return f"the server hangs: requests have had no answer for {stall.seconds:.0f} s{slots}"


def _judge_traffic(seen: Soaked, settings: SoakSettings) -> Outcome:
    soak = seen.measured
    if seen.stall or soak.seconds < settings.seconds:
        return undecided(NAME, f"it ended after {soak.seconds:.0f} of {settings.seconds:.0f} s")
    if not soak.series:
        return undecided(NAME, f"not one round of requests was finished: {LONGER}")
    notes = [
        f"{soak.requests} requests in {soak.seconds:.0f} s, without an error or a hang",
        f"at most {settings.callers} at once and {settings.rate:g} a second",
        *["a slot that is never freed would not show without /slots"] * (not seen.sees_slots),
        *[f"left out, as the server's settings refuse them: {', '.join(seen.left_out)}"] * bool(seen.left_out),
    ]
    return passed(NAME, "; ".join(notes))


def _check_answers(seen: Soaked, _: SoakSettings) -> Iterator[Outcome]:
    for name, found in seen.latest.items():
        if has_changed(known := seen.known[name], found):
            owner = next((other for other, answer in seen.known.items() if not has_changed(answer, found)), None)
            got = "the same text with other probabilities" if _shown(known) == _shown(found) else _shown(found)
            summary = f"the request `{name}` got {_shown(known)} alone, and later {got}"
            hint = "The server may mix up its slots or its cache. Try run.slots=1, --cache-ram 0, or another commit."
            yield failed(ANSWERS, "output", summary + (f", which is the answer to `{owner}`" if owner else ""), hint)
            return
    answers = list(seen.latest.values())
    if not answers:
        yield undecided(ANSWERS, f"no request was repeated: {LONGER}")
    elif not any(has_changed(answers[0], each) for each in answers):
        yield undecided(ANSWERS, "every request got the same answer, so mixed-up callers would not show")
    else:
        yield passed(ANSWERS, f"{seen.compared} answers match those that {len(answers)} requests got alone")


def _shown(answer: Answer) -> str:
    if isinstance(answer, Continuation):
        return f"{answer.text!r:.60}"
    return f"[{', '.join(f'{each:.3g}' for each in answer[:4])}, ...]"


def _check_memory(seen: Soaked, settings: SoakSettings) -> Iterator[Outcome]:
    series = seen.measured.series
    if not settings.memory:
        yield unavailable(MEMORY, "not checked, as was asked")
    elif series and all(each.host_bytes is None for each in series):
        advice = "soak it from its own host and as its user, or set server.soak.memory=false"
        yield undecided(MEMORY, f"the server's process cannot be seen from here, so a leak would not show: {advice}")
    else:
        yield judge_memory(MEMORY, series, "host_bytes")


def _check_device(seen: Soaked, settings: SoakSettings) -> Iterator[Outcome]:
    if settings.memory and any(each.device_bytes for each in seen.measured.series):
        yield judge_memory(DEVICE, seen.measured.series, "device_bytes").about(
            f"on the device, though {'; '.join(seen.device_gaps)}" if seen.device_gaps else "on the device"
        )
    elif settings.memory and seen.device_gaps:
        yield unavailable(DEVICE, f"a leak on the device would not show: {'; '.join(seen.device_gaps)}")


def _check_speed(seen: Soaked, _: SoakSettings) -> Iterator[Outcome]:
    yield judge_speed(SPEED, seen.measured.series, seen.cores)


_Part = Callable[[Soaked, SoakSettings], Iterator[Outcome]]
_PARTS: dict[str, _Part] = {ANSWERS: _check_answers, MEMORY: _check_memory, DEVICE: _check_device, SPEED: _check_speed}


def judge_parts(seen: Soaked, settings: SoakSettings) -> dict[str, Outcome]:
    return {name: each for name, part in _PARTS.items() for each in part(seen, settings)}


def _settings(scope: Scope) -> SoakSettings | None:
    return scope.recipe.server.soak if scope.serves and scope.recipe.server else None


def _row(name: str) -> CheckRule:
    def judge(scope: Scope) -> Iterator[Outcome]:
        if (seen := scope.read(NAME, Soaked)) and (settings := _settings(scope)):
            yield from _PARTS[name](seen, settings)

    return CheckRule(name, "server", judge, _settings, optional=lambda _: name == DEVICE, since=6)


ROWS = (CheckRule(NAME, "server", check_traffic, _settings, since=6), *map(_row, _PARTS))
