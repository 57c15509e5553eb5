"""How long `compare` takes for all but the speed, and that it never blocks a move to the same llama.cpp."""

import itertools

from benchmarks.common import all_of, harness, report, smollm2, timed
from harness.schema.upgrade import OF_A_SERVER

PARTS = f"--parts={','.join(OF_A_SERVER)}"
BUILDS = {"native": ["cpu"], "AVX2": ["cpu", "--set=build.options.GGML_NATIVE=OFF"], "portable": ["portable"]}
# A build and its threads. `portable` has no OpenMP: with more threads than cores it spins, and a run takes minutes.
SIDES = [*itertools.product(("native", "AVX2"), (2, 1, 3, 4)), ("portable", 2), ("portable", 1)]
PAIRS = list(itertools.product((("native", 2), ("AVX2", 1)), SIDES))


def upgrade(folder):
    flags = ["--model", smollm2(folder), PARTS]
    harness(folder, "build", "cpu", "--set=server={}")
    seconds, record = timed(harness, folder, "compare", "smollm2", "smollm2", *flags)
    found = f"{record['verdict']} in {seconds:.0f} s"
    yield report("compare, all but the speed", found, "pass in 90 s", record["verdict"] == "pass" and seconds <= 90)


def same(folder, pairs=PAIRS):
    """The arithmetic of these builds is the matter of `cpu-healthy`."""
    flags, held = ["--model", smollm2(folder), PARTS, "--set=witnesses.arithmetic=off"], {}
    for (a, a_threads), (b, b_threads) in pairs:
        sides = ["--bin-dir", _built(folder, a), "--bin-dir-b", _built(folder, b)]
        threads = [f"--set-a=run.threads={a_threads}", f"--set-b=run.threads={b_threads}"]
        record = harness(folder, "compare", "smollm2", "smollm2", *sides, *threads, *flags)
        name = f"{a} -t {a_threads} to {b} -t {b_threads}"
        statuses = {each["name"]: each["status"] for each in record["checks"]}
        # A part that was excused, or left out, would prove nothing.
        held[name] = record["verdict"] == "pass" and set(statuses.values()) == {"pass"} and "compare.logits" in statuses
        print(f"        {name}: {'; '.join(each['detail'] for each in record['checks'])}", flush=True)
    yield all_of("moves to the same commit that nothing blocks", held)


def _built(folder, name):
    return harness(folder, "build", *BUILDS[name], "--set=server={}")["build"]["bin_dir"]
