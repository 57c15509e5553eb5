"""What the harness costs over the programs that do the work."""

import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.common import COMMAND, harness, peak_megabytes, report, source_tree, timed
from harness import inspect_model
from harness.models.canary import write_canary

GIGABYTES = 4


def run(folder, *argv):
    return subprocess.run([*map(str, argv)], cwd=folder, check=True, capture_output=True, stdin=subprocess.DEVNULL)


def in_turns(rounds, *works):
    """The median seconds of each, after a round that warms the caches."""
    seconds = [[timed(work)[0] for work in works] for _ in range(rounds + 1)]
    return map(statistics.median, zip(*seconds[1:], strict=True))


def own_seconds(folder, *args):
    """The time from the command's start to its end, less its waits for llama.cpp. Examining a process counts."""
    whole, _ = timed(run, folder, sys.executable, Path(__file__).with_name("own_time.py"), *args)
    waited = float((folder / "waited").read_text())
    assert 0 < waited < whole
    return whole - waited, waited


def verify(folder):
    (whole,) = in_turns(5, partial(run, folder, *COMMAND, "verify", "cpu"))
    yield report("a warm verify", f"{whole:.1f} s", "at most 10 s", whole <= 10)
    runs = [own_seconds(folder, "verify", "cpu", "--set=witnesses.arithmetic=off") for _ in range(30)]
    own, waited = map(statistics.median, zip(*runs, strict=True))
    found = f"{own:.2f} s, beside {waited:.2f} s in llama.cpp's processes"
    yield report("the harness's own time, without the arithmetic", found, "at most 0.5 s", own <= 0.5)


def usage(folder):
    bare = partial(run, folder, sys.executable, "-c", "pass")
    ours, theirs = in_turns(30, partial(run, folder, *COMMAND, "--help"), bare)
    found = f"{ours:.3f} s, {ours - theirs:.3f} s more than Python's {theirs:.3f} s"
    yield report("--help", found, "at most 0.3 s more", ours - theirs <= 0.3)


def vocabulary(folder):
    import gguf

    path = source_tree() / "models/ggml-vocab-gemma-4.gguf"
    megabytes = peak_megabytes([*COMMAND, "model", path])
    ours, theirs = in_turns(3, partial(inspect_model, path), partial(gguf.GGUFReader, path))
    found = f"{ours:.3f} s, {theirs / ours:.0f} times as fast as GGUFReader's {theirs:.1f} s; {megabytes:.0f} MB"
    yield report("Gemma 4's vocabulary", found, "50 times, 150 MB", theirs >= 50 * ours and megabytes < 150)


def hashing(folder):
    write_canary(path := folder / "model.gguf")
    small = peak_megabytes([*COMMAND, "model", path])
    with path.open("ab") as file:
        file.writelines([os.urandom(10**6)] * (GIGABYTES * 1000))
        os.fsync(file.fileno())
    time.sleep(2)  # old enough for a hash to be remembered, which must not be what is timed
    identity, openssl = harness(folder, "model", path), partial(run, folder, "openssl", "dgst", "-sha256", path)
    assert identity["sha256"] in openssl().stdout.decode()
    assert not harness(folder, "model", path)["sha256_remembered"]
    ours, theirs = in_turns(5, partial(run, folder, *COMMAND, "model", path), openssl)
    large = peak_megabytes([*COMMAND, "model", path])
    found = f"{ours:.2f} s, {ours / theirs:.2f} times openssl's {theirs:.2f} s; {large:.0f} MB, {small:.0f} for 3 MB"
    holds = ours <= 1.1 * theirs and large < small + 20
    yield report(f"hashing {GIGABYTES} GB", found, "at most 1.1 times, in flat memory", holds)
