"""How well `tune` and `compare` do on SmolLM2."""

import statistics
import time
from collections import Counter

from benchmarks.common import harness, report, smollm2, source_tree, timed
from tests.support.history import plant, slowed_to

GRID = {"threads": "1,2,3,4", "micro_batch": "16,32,64,128,256,512", "flash_attention": "on,off"}


def tune(folder):
    workload = "bench={prefill: {tokens: 256}, decode: {depths: []}, repetitions: 3}"
    flags = ["--model", smollm2(folder), "--set", workload]
    harness(folder, "build", "cpu", "--set", "bench={}", "--set", "server={}")
    started = time.monotonic()
    rows = harness(folder, "bench", *flags, *(f"--sweep={name}={values}" for name, values in GRID.items()))["bench"][
        "rows"
    ]
    grid_seconds, best = time.monotonic() - started, max(rows, key=lambda row: row["tokens_per_second"])["varied"]
    started = time.monotonic()
    found = harness(folder, "tune", *flags, "--aim", "prefill", "--budget", int(grid_seconds / 3) - 3)["tuning"][
        "settings"
    ]
    share = (time.monotonic() - started) / grid_seconds
    sides = [
        f"--set-{side}=run.{name}={value}"
        for side, point in (("a", best), ("b", found))
        for name, value in point.items()
    ]
    (ratio,) = harness(folder, "compare", "cpu", "cpu", *flags, *sides, "--parts=speed", "--rounds=16")["comparison"][
        "ratios"
    ]
    print(f"        the grid's winner of {len(rows)}: {best}; tune's: {found}")
    speed = "{:.3f} of the grid's winner, {:.3f} to {:.3f}".format(ratio["ratio"], *ratio["interval"])
    yield report("tune, speed", speed, "at least 0.97", ratio["ratio"] >= 0.97)
    yield report("tune, time", f"{share:.2f} of the grid's {grid_seconds:.0f} s", "at most 0.33", share <= 1 / 3)


def compare(folder):
    (slow,) = plant(source_tree(), folder / "clone", [slowed_to(0.85)])
    workload = "bench={prefill: {depths: []}, decode: {tokens: 16, depths: [0]}, repetitions: 3}"
    flags = ["--model", smollm2(folder), "--set", workload, "--source", folder / "clone"]

    def outcomes(other, times):
        """How often each result came, and the seconds that each comparison took."""
        runs = [timed(harness, folder, "compare", "default", other, "--parts=speed", *flags) for _ in range(times)]
        return Counter(record["comparison"]["ratios"][0]["change"] for _, record in runs), [each for each, _ in runs]

    harness(folder, "build", "cpu", *flags[2:])
    same, seconds = outcomes("default", 20)
    found = f"{dict(same)}, in {statistics.median(seconds):.0f} s each, and at most {max(seconds):.0f} s"
    holds = same["faster"] + same["slower"] <= 1 and same["no change"] >= 15 and max(seconds) <= 300
    yield report("a build with itself", found, "at most 1 false alarm, 15 times no change, 300 s each", holds)
    slowed, _ = outcomes(slow, 10)
    yield report("a slowdown of 15%", dict(slowed), "slower at least 9 times", slowed["slower"] >= 9)
