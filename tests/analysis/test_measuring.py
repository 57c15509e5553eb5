"""The judging of speeds: intervals, references, the search and the lock."""

import math
import random
import threading
import time
from types import SimpleNamespace

import pytest

from harness import load_recipe
from harness.features.speed import load_generator
from harness.features.speed.checks import judge_tuning
from harness.features.speed.checks.ratio import fewest_rounds, needs_another_look, ratio_of
from harness.features.speed.checks.reference_speeds import judge_references, reference_for
from harness.features.speed.checks.tests import differences, varied_recipe
from harness.features.speed.search import Search, most_that_fit
from harness.features.speed.tuning import about_context, about_devices, about_trials, axes_for, start_of, without_hidden
from harness.redaction import Secrets
from harness.reports import csv_files
from harness.schema.results import Device, Offload
from harness.schema.settings import RunSettings
from harness.schema.speed import Row, SpeedTest, Tuning, Usage
from harness.system import locks
from harness.system.progress import SILENT

WORK = SpeedTest(test="decode", tokens=64, depth=0)
PREFILL = SpeedTest(test="prefill", tokens=256, depth=0)
PLAIN = RunSettings()


def row(speed=100, **conditions):
    known = {"hardware": "NVIDIA A100", "test": "decode", "depth": "0", "threads": "4", "model_sha256": "ab"}
    return Row(
        **WORK.model_dump(),
        varied={},
        verdict="pass",
        detail="",
        tokens_per_second=speed,
        conditions=known | conditions,
        usage=Usage(),
        offload=Offload(placement="none"),
        argv=(),
        log="",
    )


def changes(share, noise, count=200):
    draw = random.Random(0).lognormvariate
    rounds = ([[draw(0, noise) * factor for _ in range(10)] for factor in (1, share)] for _ in range(count))
    return [ratio_of(WORK, a, b, 0.05).change for a, b in rounds]


def test_a_change_must_beat_the_noise_and_the_threshold():
    assert sum(change in ("faster", "slower") for change in changes(1, 0.2, 1000)) < 60
    assert changes(0.85, 0.05).count("slower") > 190
    assert set(changes(0.98, 0.005)) == {"no change"}
    assert "no change" not in changes(1, 0.3)


def test_the_interval_is_wilcoxons():
    # With 10 pairs the tables give the ninth of the 55 Walsh averages from each end, and with 5 there is none.
    found = ratio_of(WORK, [1] * 10, [4**n for n in range(10)], 0.05)
    assert (found.ratio, *found.interval) == pytest.approx((2**9, 2**4, 2**14))
    assert ratio_of(WORK, [1] * 5, [2] * 5, 0.05).change == "inconclusive"


@pytest.mark.parametrize(
    ("measured", "status", "said"),
    [
        (row(91), "pass", "91%"),
        (row(89), "fail", "89%"),
        (row(10, threads="2"), "inconclusive", "threads is 2 here, not 4"),
        (row(10, hardware="NVIDIA A10"), "unavailable", "this is NVIDIA A10"),
        (row(10, cache_type_k="q8_0"), "inconclusive", "does not give its cache_type_k"),
        (row(200, flash_attention="on"), "inconclusive", "does not give its flash_attention"),
        (row(200, args="-sm row"), "inconclusive", "does not give its args"),
        (row(200, **{"env.GGML_X": "1"}), "inconclusive", "does not give its env.GGML_X"),
        (row(200, device_count="2"), "inconclusive", "does not give its device_count"),
        (row(200, build_backend="cuda"), "inconclusive", "does not give its build_backend"),
        (row(micro_batch="512", poll="default", **{"env.CUDA_VISIBLE_DEVICES": "3"}), "pass", "100%"),
    ],
)
def test_a_reference_holds_only_under_its_own_conditions(measured, status, said):
    (outcome,) = judge_references([reference_for(row())], [measured])
    assert (outcome.check.status, said in outcome.check.detail) == (status, True)
    assert status != "fail" or outcome.failure.class_ == "performance"


def status_of(reference, measured):
    return next(judge_references([reference], [measured])).check.status


def test_a_written_reference_keeps_what_was_set():
    given = {"placement": "partial", "layers_placed": "9", "cpu": "EPYC", "micro_batch": "64", "args": "-nkvo"}
    reference = reference_for(row(**given))
    assert status_of(reference, row(**given)) == "pass"
    for name in given:
        assert status_of(reference, row(**given | {name: "other"})) == "inconclusive"


def test_a_references_host_must_match_every_device():
    devices = [Device(name="CUDA", description=name, software=False, weight_bytes=1) for name in ("A100", "H100")]
    both = row(hardware="A100 + H100", device_count="2").model_copy(update={"offload": Offload(devices=devices)})
    assert status_of(reference_for(both), both) == "pass"
    assert status_of(reference_for(both).model_copy(update={"host": "A100"}), both) == "unavailable"


@pytest.mark.parametrize(("tests", "rounds"), [(1, 6), (2, 7), (3, 7), (4, 8)])
def test_the_fewest_rounds_that_can_decide(tests, rounds):
    found = [ratio_of(WORK, [1] * count, [2] * count, 0.05, tests).change for count in (rounds - 1, rounds)]
    assert (fewest_rounds(tests), found) == (rounds, ["inconclusive", "faster"])


@pytest.mark.parametrize("command", [["compare", "cpu", "cpu"], ["bisect", "--good", "a", "--bad", "b"]], ids=str)
def test_too_few_rounds_start_nothing(harness, tmp_path, command):
    assert "--rounds 7" in harness(*command, "--rounds", "6", code=2).stderr
    assert not (tmp_path / "logs").exists()


def test_differences_come_from_every_workload():
    pairs = [({"threads": "4"}, {"threads": "4", "a": "1"}), ({"threads": "4"}, {"threads": "2"})]
    assert differences(pairs) == {"a": (None, "1"), "threads": ("4", "2")}


def test_a_ping_is_not_the_first_token():
    def text(path, body, logged, on_piece):
        on_piece(b":\n\n")
        time.sleep(0.02)
        on_piece(last := b'data: {"timings": {"prompt_n": 1, "predicted_n": 1}}\n\n')
        return f":\n\n{last.decode()}"

    timed = load_generator._ask(SimpleNamespace(text=text), [1], 1, 0)
    assert timed.first_token - timed.sent >= 0.02


@pytest.mark.parametrize(("before", "off"), [(0, 1), (999_000, 20), (1_234_567, 30), (98_765_432, 300)])
def test_the_counts_of_metrics_are_rounded(before, off):
    start, end = (round(float(f"{count:g}")) for count in (before, before + 4321))
    assert load_generator.adds_up(start, 4321, end)
    assert not load_generator.adds_up(start, 4321 + off, end)


@pytest.mark.parametrize(
    ("change", "offload"),
    [
        ({"gpu_layers": "0"}, "none"),
        ({"gpu_layers": "30"}, "partial"),
        ({"gpu_layers": "31"}, "full"),
        ({"cpu_moe": "2"}, "partial"),
        ({"env.CUDA_VISIBLE_DEVICES": ""}, "full"),
        ({"devices": "none"}, "full"),
    ],
)
def test_only_layers_and_experts_change_what_a_row_expects(change, offload):
    assert varied_recipe(load_recipe("cuda"), change, 31, has_experts=True).expected_offload == offload


@pytest.mark.parametrize("room", [-1, 0, 1, 17, 30, 31, 99])
def test_the_most_layers_that_fit(room):
    assert most_that_fit(31, lambda count: count <= room) == (min(room, 31) if room >= 0 else None)


def test_the_search_goes_on_after_a_trial_without_a_speed():
    def speed(point):
        size = int(point["micro_batch"])
        return None if size > 256 else size * {"off": 1, "on": 1.2}.get(point.get("flash_attention"), 1.1)

    axes = axes_for(SpeedTest(test="prefill", tokens=2048, depth=0), 1, 1, False, PLAIN)
    best = Search(speed, lambda: True).run({"threads": "1", "micro_batch": "512"}, axes)[0]
    assert best == {"threads": "1", "micro_batch": "256", "flash_attention": "on"}


def test_the_search_keeps_to_the_quota_and_to_the_time():
    assert axes_for(WORK, physical=64, usable=4, on_device=False, run=PLAIN)["threads"] == ["1", "2", "3", "4"]
    tried = []
    Search(lambda point: tried.append(point) or 1, lambda: len(tried) < 3).run({}, axes_for(WORK, 16, 32, False, PLAIN))
    assert len(tried) == 3


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [({}, "16 32 64 128 512"), ({"micro_batch": 48}, "16 32 48 64 128 256"), ({"batch": 64}, "16 32 512")],
)
def test_one_micro_batch_stands_for_all_that_hold_the_prompt(settings, sizes):
    assert axes_for(PREFILL, 2, 2, False, RunSettings(**settings))["micro_batch"] == sizes.split()


def test_prefill_is_tuned_by_the_threads_that_it_uses():
    axes = axes_for(PREFILL, 4, 4, False, RunSettings(batch_threads=2))
    assert start_of(row(threads="2", batch_threads="2"), axes) == {"batch_threads": "2", "flash_attention": "on"}


def race(seed, noise):
    """Whether a lead of 4% is found where trials are slowed at random, and in how many trials."""
    draw, tried = random.Random(seed), []

    def speed(point):
        tried.append(point)
        size = {"16": 0.7, "32": 0.85, "128": 1}.get(point["micro_batch"], 0.96)
        return size * int(point["threads"]) * math.exp(-noise * draw.expovariate(1))

    axes = axes_for(PREFILL, 2, 2, False, PLAIN)
    best = Search(speed, lambda: True).run(start_of(row(micro_batch="512"), axes), axes)[0]
    return best["micro_batch"] == "128", len(tried)


def test_the_race_goes_on_for_as_long_as_noise_hides_the_winner():
    noisy, calm = ([race(seed, noise) for seed in range(50)] for noise in (0.07, 0.002))
    assert sum(found for found, _ in noisy) >= 42
    assert max(trials for _, trials in noisy) < 90
    assert all(found and trials < 20 for found, trials in calm)


def test_a_winner_that_fails_again_is_no_pass():
    gain = ratio_of(WORK, [1] * 6, [2] * 6, 0.02)
    found = Tuning(settings={}, gain=gain, findings=(), argv=(), seconds=1)
    dead = row().model_copy(update={"verdict": "fail", "varied": {"side": "tuned"}, "detail": "it crashed"})
    check = judge_tuning([row(), dead], found, has_winner=True).check
    assert (check.status, "it crashed" in check.detail) == ("inconclusive", True)


def test_a_tuned_recipe_loses_its_secrets_whole():
    args = ["-t", "2", "--hf-token", "abc", "-nkvo", "--api-key=abc"]
    data = {"run": {"args": args, "env": {"HF_TOKEN": "abc", "A": "1"}}, "source": {"from": ["https://abc@host/x"]}}
    expected = {"run": {"args": ["-t", "2", "-nkvo"], "env": {"A": "1"}}, "source": {}}
    assert without_hidden(Secrets(()).hide_in(data)) == expected


def test_findings():
    said = " ".join(about_trials([row(20, threads="64"), row()], row(), usable=4))
    assert "only 4 cores" in said
    assert "64 give 20% of the speed of 4" in said
    assert "idle: H100" in next(about_devices(row(), ["H100"]))
    assert "trained for" in next(about_context(65536, 8192, 512, 2**30, 2**28))
    assert not list(about_context(2048, 8192, 512, 2**20, 2**28))


def test_text_stays_text_in_a_sheet():
    assert ",'=cmd()," in csv_files.of_rows([row(model="=cmd()")])


def test_a_measurement_waits_for_builds_and_later_builds_wait_for_it():
    order = []

    def hold(lock, name):
        with lock(SILENT):
            order.append(name)

    threads = [
        threading.Thread(target=hold, args=each)
        for each in ((locks.reserve_host, "measure"), (locks.share_host, "later"))
    ]
    with locks.share_host(SILENT):
        hold(locks.share_host, "beside")
        for thread in threads:
            thread.start()
            time.sleep(0.1)
        order.append("built")
    for thread in threads:
        thread.join()
    assert order == ["beside", "built", "measure", "later"]


@pytest.mark.parametrize(
    ("b", "again"),
    [([0.8, 1.1, 0.7] * 2, True), ([0.8] * 6, False), ([0.9, 1.1, 1] * 2, True), ([1] * 6, False)],
    ids=["seen but unproven", "proven", "noise alone", "no change"],
)
def test_only_an_inconclusive_ratio_gets_another_look(b, again):
    assert needs_another_look([ratio_of(WORK, [1] * 6, b, 0.05)]) == again
