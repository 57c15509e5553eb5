"""How a soak is judged, and how it tells a hang from a slow server."""

import json
import random
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from harness.features.server.checks import soak
from harness.features.server.checks.soak_trends import MIB, judge_memory, judge_speed, thinned
from harness.features.server.soak import watchdog
from harness.features.server.soak.gauges import cache_warning
from harness.parsers import soak_answers
from harness.parsers.server_answers import RequestError, read_slots
from harness.schema.server import Choice, Continuation
from harness.schema.soak import Sample, Soak, SoakSettings, seconds_in
from harness.schema.soak_evidence import Soaked
from harness.system import host


def series(count=40, mib=lambda _: 100, ms=lambda _: 200, load=lambda _: 0, shared=False):
    """Rounds of 11 requests and 3 seconds. The functions take the round's number."""
    return [
        Sample(
            seconds=3 * n,
            requests=11 * n,
            host_bytes=mib(n) and int(mib(n) * MIB),
            typical_ms=1,
            slowest_ms=1,
            alone_ms=ms(n),
            other_load=load(n),
            is_shared=shared,
        )
        for n in range(1, count + 1)
    ]


@pytest.mark.parametrize(("typed", "seconds"), [("10m", 600), ("90s", 90), ("1h30m", 5400), ("45", 45), ("1.5H", 5400)])
def test_a_duration(typed, seconds):
    assert seconds_in(typed) == seconds


@pytest.mark.parametrize("typed", ["", "0", "-5", "ten", "10ms", "1h30", "nan", "inf", "5s1m"])
def test_what_is_no_duration(typed):
    with pytest.raises(ValueError, match="such as 90s"):
        SoakSettings(duration=typed)


MEMORY = {
    "level": (series(), "pass"),
    "a cache that fills": (series(mib=lambda n: 100 + 8000 * (1 - 0.3**n)), "pass"),
    "a buffer that is touched late": (series(mib=lambda n: 100 + 500 * (n > 20)), "pass"),
    "large entries that come and go": (series(400, mib=lambda n: 4000 + 300 * random.Random(n).random()), "pass"),
    "a leak": (series(10, mib=lambda n: 100 + 11 * n), "fail"),
    "a leak among such entries": (series(200, mib=lambda n: 11 * n + 300 * random.Random(n).random()), "fail"),
    "a small leak": (series(400, mib=lambda n: 100 + n / 4), "fail"),
    "a leak that begins late": (series(400, mib=lambda n: 100 + 11 * max(0, n - 388)), "fail"),
    "a leak in large steps": (series(mib=lambda n: 100 + 256 * (n // 15)), "inconclusive"),
    "growth under other people's traffic": (series(mib=lambda n: 100 + 11 * n, shared=True), "inconclusive"),
    "too few rounds": (series(9), "inconclusive"),
    "too few for that much noise": (series(12, mib=lambda n: 4000 + 300 * (n % 2)), "inconclusive"),
}


@pytest.mark.parametrize("case", MEMORY)
def test_memory(case):
    samples, status = MEMORY[case]
    assert judge_memory("memory", samples, "host_bytes").check.status == status


def slower(n):
    return 200 if n < 20 else 500


SPEED = {
    "steady": (series(), "pass"),
    "a dip that ends": (series(ms=lambda n: 900 if 15 < n < 38 else 200), "pass"),
    "a few milliseconds": (series(ms=lambda n: slower(n) / 50), "pass"),
    "a lasting loss": (series(ms=slower), "fail"),
    "a host that became busy": (series(ms=slower, load=lambda n: 2 * (n >= 20)), "inconclusive"),
    "a host that was always full": (series(ms=slower, load=lambda _: 7), "inconclusive"),
    "a host that cannot be seen": (series(ms=slower, load=lambda _: None), "inconclusive"),
    "other people's traffic": (series(ms=slower, shared=True), "inconclusive"),
    "too few rounds": (series(5), "inconclusive"),
}


@pytest.mark.parametrize("case", SPEED)
def test_speed(case):
    samples, status = SPEED[case]
    assert judge_speed("speed", samples, cores=8).check.status == status


def test_a_long_series_stays_short_and_still_shows_a_leak():
    kept = ()
    for sample in series(1000, mib=lambda n: 100 + n):
        kept = thinned((*kept, sample), 50)
    assert (len(kept), sum(each.rounds for each in kept), kept[-1].requests) == (50, 1000, 11000)
    assert "0.09" in judge_memory("memory", kept, "host_bytes").failure.summary


def parts(samples=(), memory=True, **seen):
    soaked = Soaked(measured=Soak(seconds=1, requests=1, kinds={}, series=samples), **seen)
    stored = Soaked.model_validate_json(soaked.model_dump_json())
    return {
        name: each.check for name, each in soak.judge_parts(stored, SoakSettings(duration=1, memory=memory)).items()
    }


def test_memory_that_cannot_be_seen_does_not_pass():
    unseen = series(mib=lambda _: None)
    assert parts(unseen)[soak.MEMORY].status == "inconclusive"
    assert parts(unseen, memory=False)[soak.MEMORY].status == "unavailable"
    assert parts(series(), device_gaps=["NVML is silent"])[soak.DEVICE].status == "unavailable"


def test_a_leak_on_the_device():
    found = parts([each.model_copy(update={"device_bytes": each.requests * MIB}) for each in series()])
    assert (found[soak.MEMORY].status, found[soak.DEVICE].status) == ("pass", "fail")


def said(token, likely):
    return Continuation(text=str(token), choices=(Choice(token=token, likely=likely),), cached=0)


@pytest.mark.parametrize(
    ("a", "rounded", "b"),
    [
        (said(1, {1: 0.5, 2: 0.49}), said(2, {2: 0.5, 1: 0.49}), said(3, {3: 0.9})),
        ((1.0, -2.0, 3.0), (1.01, -2.0, 2.98), (3.0, 1.0, -2.0)),
    ],
)
def test_answers(a, rounded, b):
    known = {"a": a, "b": b}
    assert parts(known=known, latest={"a": rounded, "b": b})[soak.ANSWERS].status == "pass"
    mixed = parts(known=known, latest={"a": b, "b": b})[soak.ANSWERS]
    assert (mixed.status, "the answer to `b`" in mixed.detail) == ("fail", True)
    assert parts(known={"a": a, "b": a}, latest={"a": a, "b": a})[soak.ANSWERS].status == "inconclusive"


def test_a_cache_that_the_host_cannot_hold():
    assert "8,192 MiB" in cache_warning([], 4 << 30)
    assert "without limit" in cache_warning(["-1"], 1 << 40)
    assert cache_warning([], 9 << 30) is None
    assert cache_warning(["0"], 0) is None
    assert cache_warning(["9999", "100"], 1 << 30) is None


def test_the_room_in_a_control_group(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 1500\n")
    monkeypatch.setattr(host, "_own_cgroups", lambda *_: [tmp_path])
    assert host.memory_left(1) == 2000


OURS = 7


def slot(seed=OURS, written=3):
    return {
        "id": 2,
        "is_processing": True,
        "id_task": 5,
        "params": {"seed": seed},
        "n_prompt_tokens_processed": 9,
        "next_token": [{"n_decoded": written}],
    }


@pytest.fixture
def watch(monkeypatch):
    """Start a watchdog over one slot, which a function makes from the seconds so far."""
    monkeypatch.setattr(watchdog, "LEAST_PATIENCE", 0.6)
    monkeypatch.setattr(watchdog, "_POLL_SECONDS", 0.02)
    started, dogs = time.monotonic(), []

    def start(state):
        endpoint = SimpleNamespace(timeout=900, text=lambda *_, **__: json.dumps([state(time.monotonic() - started)]))
        dogs.append(dog := watchdog.Watchdog(endpoint, OURS, lambda: None))
        dog.expected = 0
        dog.start()
        return dog

    yield start
    dogs[0].over.set()


def test_a_slow_answer_is_awaited_while_a_slot_moves(watch):
    assert watch(lambda seconds: slot(written=int(20 * seconds))).wait([lambda: time.sleep(1.2)]) == [None]


def test_a_request_hangs_if_no_slot_moves(watch):
    with pytest.raises(watchdog.StallError) as caught:
        watch(lambda _: slot()).wait([lambda: time.sleep(5)])
    assert (caught.value.stall.slot, caught.value.stall.slots_answer) == (None, True)


@pytest.mark.parametrize("speed", [0, 1000])
def test_our_slot_must_be_freed(watch, speed):
    with pytest.raises(watchdog.StallError) as caught:
        watch(lambda seconds: slot(written=int(speed * seconds))).await_free_slots()
    assert (caught.value.stall.slot, bool(caught.value.stall.tokens)) == (2, bool(speed))


def test_someone_elses_slot_is_noted_and_not_awaited(watch):
    dog = watch(lambda seconds: slot(seed=1, written=int(1000 * seconds)))
    dog.await_free_slots()
    assert dog.take_others()


TOKEN = {"id": 1, "top_logprobs": [{"id": 1, "logprob": -0.1}]}
REPLY = {"message": {"content": "a"}, "finish_reason": "stop", "logprobs": {"content": [TOKEN]}}


def damaged(data, chance):
    if chance.random() < 0.15:
        return chance.choice([None, "x", -1, 1e999, 10**400, [], [[]], True])
    if isinstance(data, dict):
        return {key: damaged(value, chance) for key, value in data.items()}
    return [damaged(each, chance) for each in data] if isinstance(data, list) else data


@pytest.mark.parametrize(
    ("read", "sound"),
    [
        (read_slots, [slot()]),
        (lambda text: soak_answers.read_chat(text, False), {"choices": [REPLY]}),
        (soak_answers.read_embedding, [{"embedding": [[0.5, 1]]}]),
        (soak_answers.read_scores, {"results": [{"index": 0, "relevance_score": 2}]}),
    ],
)
def test_a_damaged_answer_raises_only_a_request_error(read, sound):
    assert read(json.dumps(sound))
    chance = random.Random(0)
    for _ in range(500):
        with suppress(RequestError):
            read(json.dumps(damaged(sound, chance)))
