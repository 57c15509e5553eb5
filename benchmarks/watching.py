"""What `watch` costs a program that decodes. A difference of speeds drowns in noise, so the tracer itself is timed."""

import os
import re
import statistics
import subprocess
from pathlib import Path

from benchmarks.common import harness, report, smollm2
from harness.observers.tracer import tracing
from tests.support.command import ROOT
from tests.support.preloaded import compile_c

TOKENS = 256
TOKEN_MICROSECONDS = 3000  # as on a GPU


def timed_tracer(folder):
    """Build the tracer as native/CMakeLists.txt does, with a clock around its work on each graph."""
    sources = [ROOT / "native" / name for name in ("trace_output.c", "trace_models.c", "ggml_layout.c")]
    flags = ["-O3", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-fexceptions", "-pthread"]
    path = folder / "timed-tracer.so"
    compile_c(*flags, f"-I{ROOT / 'native'}", Path(__file__).with_name("timed_tracer.c"), *sources, "-o", path)
    return path


def measure(folder, bin_dir, model):
    """Return the microseconds that the tracer took for each token, after the one that warms up."""
    argv = [f"{bin_dir}/llama-bench", "-m", model, "-p", 0, "-n", TOKENS, "-r", 1, "-t", 1]
    with tracing("bench") as tracer:
        tracer.library = timed_tracer(folder)
        done = subprocess.run([*map(str, argv)], env=tracer.environment(os.environ), check=True, capture_output=True)
        assert any(each.graphs for each in tracer.read().loads.values())
        assert not tracer.why_incomplete()
    _, *tokens = (int(each) / 1000 for each in re.findall(rb"tracer: (\d+) ns", done.stderr))
    assert len(tokens) == TOKENS
    return tokens


def watch(folder):
    bin_dir = harness(folder, "build", "cpu", "--set", "bench={}")["build"]["bin_dir"]
    mean = statistics.mean(tokens := measure(folder, bin_dir, smollm2(folder)))
    share = mean / TOKEN_MICROSECONDS
    found = f"{mean:.0f} µs for each token (median {statistics.median(tokens):.0f}), {share:.1%} of 3 ms"
    yield report("the cost of watch", found, "under 2%", share < 0.02)
