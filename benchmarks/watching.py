"""What `watch` costs a program that decodes."""

import json
import statistics
import subprocess

from benchmarks.common import COMMAND, harness, report, smollm2

ROUNDS = 20


def decoding_speed(folder, argv):
    """The fastest repetition, which other load on the machine has disturbed least."""
    done = subprocess.run([*map(str, argv)], cwd=folder, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    return max(json.loads(done.stdout)[0]["samples_ts"])


def measure(folder, bin_dir, model, rounds=ROUNDS):
    """Return the share of its speed that llama-bench loses in each round. The two sides take turns at going first."""
    alone = [f"{bin_dir}/llama-bench", "-m", model, "-p", 0, "-n", 64, "-r", 5, "-o", "json"]
    sides = {"alone": alone, "watched": [*COMMAND, "watch", "--expect", "none", "--enforce", "--", *alone]}
    losses = []
    for number in range(rounds):
        speeds = {name: decoding_speed(folder, sides[name]) for name in sorted(sides, reverse=number % 2 == 1)}
        losses.append(1 - speeds["watched"] / speeds["alone"])
    return losses


def watch(folder):
    bin_dir = harness(folder, "build", "cpu", "--set", "bench={}")["build"]["bin_dir"]
    low, median, high = statistics.quantiles(measure(folder, bin_dir, smollm2(folder)))
    found = f"{median:.1%} of decoding speed; half of {ROUNDS} rounds lie between {low:.1%} and {high:.1%}"
    yield report("the cost of watch", found, "under 2%", median < 0.02)
