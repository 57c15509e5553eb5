"""Learn each request's answer alone, then repeat them all from several callers, round after round."""

import math
import random
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from statistics import median

from harness.checks.requests import is_too_long
from harness.features.server.checks.soak import NAME, SPEED, has_changed, judge_parts
from harness.features.server.checks.soak_trends import LASTING, thinned
from harness.features.server.session import Session
from harness.features.server.soak import plot
from harness.features.server.soak.gauges import Gauges
from harness.features.server.soak.traffic import Request, Traffic, Visit, plan
from harness.features.server.soak.watchdog import StallError, Watchdog
from harness.parsers.server_answers import RequestError
from harness.schema.server import Continuation
from harness.schema.soak import Sample, Soak, SoakSettings
from harness.schema.soak_evidence import Answer, Soaked, Stall
from harness.system import host
from harness.system.progress import Advance

MOST_SAMPLES = 400
_SAVE_SECONDS = 60
# How many times the slowest answer so far a server may stay silent. At first, no long prompt has been timed.
_WHILE_LEARNING, _LATER = 40, 8


class _Left(Exception):
    """Drops the connection."""


def soak(session: Session, settings: SoakSettings) -> None:
    gauges = Gauges(session)
    if session.workload.generates and (warning := gauges.warn_of_cache()):
        session.progress.notice(warning)
    if settings.memory and not session.pid:
        session.progress.notice("The server's process cannot be seen from here, so the soak cannot find a leak.")
    limits = f"at most {settings.callers} requests at once and {settings.rate:g} a second"
    with session.progress.step(f"Soaking for {settings.duration}, with {limits}") as advance:
        run = _Run(session, settings, gauges, advance)
        try:
            run.go()
        except RequestError as error:
            run.stall = error.stall if isinstance(error, StallError) else None
            plot.draw(run.end().measured, session.folder.path("soak.png"))
            raise
        except BaseException:
            run.end()
            raise
        plot.draw(run.end().measured, session.folder.path("soak.png"))


class _Run:
    def __init__(self, session: Session, settings: SoakSettings, gauges: Gauges, advance: Advance) -> None:
        self._session, self._settings, self._gauges, self._advance = session, settings, gauges, advance
        self._mark = secrets.randbelow(2**31)
        self._watchdog = Watchdog(session.endpoint, self._mark if session.workload.generates else None, self._tick)
        self._started = time.monotonic()
        self._starts: deque[float] = deque(maxlen=math.ceil(settings.rate))
        self._lock = threading.Lock()
        self._kinds: Counter[str] = Counter()
        self._known: dict[str, Answer] = {}
        self._latest: dict[str, Answer] = {}
        self._compared, self._has_wrong_answer = 0, False
        self._left_out: list[str] = []
        self._series: tuple[Sample, ...] = ()
        self.stall: Stall | None = None

    def go(self) -> None:
        self._watchdog.start()
        (planned,) = self._watchdog.wait([partial(plan, self._session, self._settings.callers, self._mark)])
        traffic, chance, saved = self._learn(planned), random.Random(self._session.recipe.run.seed), 0.0
        while not (self._is_over() or self._has_failed()):
            self._round(traffic.timed, deque(chance.sample(traffic.visits, len(traffic.visits))))
            if self._seconds - saved > _SAVE_SECONDS:  # so that a killed run keeps its series
                saved = self._seconds
                self._session.folder.write(NAME, self._evidence())

    def end(self) -> Soaked:
        self._watchdog.over.set()
        self._session.folder.write(NAME, seen := self._evidence())
        return seen

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def _is_blind(self) -> bool:
        """Whether our requests may be waiting behind other people's, unseen."""
        return not self._watchdog.sees_slots and self._session.folder.record.kind == "check-server"

    def _tick(self) -> None:
        self._advance(int(min(self._seconds, self._settings.seconds)), int(self._settings.seconds))

    def _is_over(self) -> bool:
        return self._seconds >= self._settings.seconds or self._has_wrong_answer or self._watchdog.over.is_set()

    def _has_failed(self) -> bool:
        """Speed may yet recover, until the loss has lasted for as long as is ever looked at."""
        failing = {name for name, each in judge_parts(self._evidence(), self._settings).items() if each.failure}
        return bool(failing - {SPEED} or (failing and self._seconds > 3 * LASTING))

    def _learn(self, traffic: Traffic) -> Traffic:
        slowest = 0.0
        for request in (traffic.timed, *(each for visit in traffic.visits for each in visit)):
            if self._is_over():
                break
            try:
                ((seconds, answer),) = self._watchdog.wait([partial(self._send, request)])
            except RequestError as error:
                if request.kind not in ("long", "tools") or not _is_refusal(error):
                    raise
                self._left_out.append(request.name)
                continue
            slowest = max(slowest, seconds)
            self._expect(_WHILE_LEARNING * slowest)
            if answer is not None and request is not traffic.timed:
                self._known[request.name] = answer
        self._expect(_LATER * slowest)
        self._watchdog.await_free_slots()
        return traffic._replace(visits=tuple(each for each in traffic.visits if each[0].name not in self._left_out))

    def _expect(self, seconds: float) -> None:
        if not self._is_blind:
            self._watchdog.expected = seconds

    def _round(self, timed: Request, visits: deque[Visit]) -> None:
        callers = [lambda: list(self._call(visits))] * self._settings.callers
        times = [seconds for each in self._watchdog.wait(callers) for seconds in each]
        self._watchdog.await_free_slots()
        if self._is_over():  # the round may be incomplete
            return
        ((alone, _),) = self._watchdog.wait([partial(self._send, timed)])
        sample = Sample(
            seconds=round(self._seconds, 1),
            requests=self._kinds.total(),
            typical_ms=round(1000 * median(times), 1),
            slowest_ms=round(1000 * max(times), 1),
            alone_ms=round(1000 * alone, 1),
            is_shared=self._watchdog.take_others() or self._is_blind,
            **self._gauges.read(),
        )
        self._series = thinned((*self._series, sample), MOST_SAMPLES)

    def _call(self, visits: deque[Visit]) -> Iterator[float]:
        """Be one caller. Yield the time of each answer."""
        while visit := _take(visits):
            for request in visit:
                if self._is_over():
                    return
                seconds, answer = self._send(request)
                self._compare(request, answer)
                yield seconds

    def _compare(self, request: Request, answer: Answer | None) -> None:
        known = self._known.get(request.name)
        if known is None or answer is None or (request.kind == "stream" and not all(map(_has_tokens, (known, answer)))):
            return
        with self._lock:
            if not self._has_wrong_answer:
                self._latest[request.name], self._has_wrong_answer = answer, has_changed(known, answer)
                self._compared += 1

    def _send(self, request: Request) -> tuple[float, Answer | None]:
        def on_piece(_: bytes) -> None:
            self._watchdog.note_life()
            if request.read is None or self._watchdog.over.is_set():
                raise _Left

        self._await_turn(request.kind)
        started = time.monotonic()
        with suppress(_Left):
            text = self._session.endpoint.text(request.path, dict(request.body), logged=False, on_piece=on_piece)
            return time.monotonic() - started, request.read(text) if request.read else None
        return time.monotonic() - started, None

    def _await_turn(self, kind: str) -> None:
        """Requests start in bursts, which overlap even on a fast server, and no second has more than the rate."""
        with self._lock:
            now, starts = time.monotonic(), self._starts
            turn = max(now, starts[0] + len(starts) / self._settings.rate) if len(starts) == starts.maxlen else now
            starts.append(turn)
            self._kinds[kind] += 1
            self._watchdog.excuse(turn)
        if self._watchdog.over.wait(turn - now):
            raise RequestError("the soak has ended")

    def _evidence(self) -> Soaked:
        with self._lock:
            kinds, latest = dict(self._kinds), dict(self._latest)
        seconds = math.ceil(self._seconds * 10) / 10
        return Soaked(
            measured=Soak(seconds=seconds, requests=sum(kinds.values()), kinds=kinds, series=self._series),
            known=self._known,
            latest=latest,
            compared=self._compared,
            stall=self.stall,
            sees_slots=self._watchdog.sees_slots,
            left_out=tuple(self._left_out),
            cores=host.usable_cores(),
            device_gaps=self._gauges.device_gaps,
        )


def _take(visits: deque[Visit]) -> Visit:
    try:
        return visits.popleft()
    except IndexError:
        return ()


def _has_tokens(answer: Answer) -> bool:
    """A stream that ends at once has none, and that may be a near tie."""
    return isinstance(answer, Continuation) and bool(answer.choices)


def _is_refusal(error: RequestError) -> bool:
    """llama-server answers HTTP 500 to some requests that its settings rule out."""
    return (
        error.status == 400 or is_too_long(str(error)) or any(each in str(error) for each in ("--jinja", "too large"))
    )
