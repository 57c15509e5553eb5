"""The tracer and the probe in the default pin's libraries: under sanitizers, while waiting, and on unusual graphs."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from harness.features.arithmetic.checks import plan
from harness.features.arithmetic.probe import Request
from harness.observers.tracer import listening, next_call, tracing
from tests.support import models
from tests.support.command import ROOT, need
from tests.support.preloaded import (
    SMALL_LOGITS,
    SMALL_REQUEST,
    build_library,
    build_small_llama,
    compile_c,
    run_with_probe,
)
from tests.support.watching import build_app

pytestmark = pytest.mark.real

TEXT = "A short text, which the batches repeat."
# The program leaves its models loaded when it ends.
OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=1"}


@pytest.fixture(scope="module")
def headers(source_tree):
    return [source_tree / "include", source_tree / "ggml/include"]


@pytest.fixture(scope="module")
def app(cpu_build, headers, tmp_path_factory):
    return build_app(tmp_path_factory.mktemp("app") / "app", headers, cpu_build)


@contextmanager
def traced(*argv, library=None):
    """Yield the running program, its tracer, and the socket on which it calls."""
    with tracing("run") as tracer, listening(tracer.folder, 0.05) as listener:
        tracer.library = library or tracer.library
        env = tracer.environment(os.environ | OPTIONS)
        with subprocess.Popen([*map(str, argv)], env=env, stdin=subprocess.PIPE) as program:
            try:
                yield program, tracer, listener
            finally:
                program.kill()


def answer_until_the_end(program, listener):
    """Return the load that each call named."""
    loads = []
    while program.poll() is None:
        with next_call(listener) as call:
            loads += [call.load] if call else []
    return loads


class Sanitized(NamedTuple):
    flags: tuple[str, ...]
    start: tuple[str, ...]
    app: Path
    trace: Path
    probe: Path


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def sanitized(request, cpu_build, headers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    flags = (f"-fsanitize={request.param}", "-fno-sanitize-recover=all", "-g")
    libraries = [build_library(name, folder, *flags) for name in ("trace", "probe")]
    # Older sanitizers cannot start if the kernel's addresses are very random.
    start = (need("setarch"), os.uname().machine, "-R")
    is_allowed = subprocess.run([*start, "true"], capture_output=True, check=False).returncode == 0
    return Sanitized(flags, start * is_allowed, build_app(folder / "app", headers, cpu_build, *flags), *libraries)


def test_the_tracer_under_sanitizers(sanitized, canary, tmp_path):
    first = models.split(canary, tmp_path)[0]
    steps = ["load", canary, 0, "decode", 2, 3, "threads", 4, "free", "fork", "load", first, 0, "decode", 1, 1, "free"]
    with traced(*sanitized.start, sanitized.app, *steps, library=sanitized.trace) as (program, tracer, listener):
        called = answer_until_the_end(program, listener)
        assert program.returncode == 0  # a sanitizer's report is on stderr
        computed = {model.id for model in tracer.read().models if model.graphs}
        assert (len(computed), set(called), tracer.why_incomplete()) == (6, computed, None)


def test_the_probe_under_sanitizers(sanitized, app, canary, tmp_path):
    batches = plan.batches(plan.QUICK._replace(prompt=8))[:3]
    request, steps = Request(TEXT, batches, 1, watched=batches[0].scenario), ["load", canary, 0, "decode", 1, 1]
    done, found = run_with_probe([*sanitized.start, sanitized.app, *steps], tmp_path, request, sanitized.probe, OPTIONS)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    _, usual = run_with_probe([app, *steps], tmp_path, request)
    assert (len(found.logits), len(found.nodes) > 20) == (10, True)
    assert np.array_equal(found.logits, usual.logits)


def test_the_probe_under_sanitizers_with_only_llama_decode(sanitized, tmp_path):
    program = build_small_llama(tmp_path, "0,0,", ["DECODE"], sanitized.flags)
    done, found = run_with_probe([*sanitized.start, program], tmp_path, SMALL_REQUEST, sanitized.probe, OPTIONS)
    assert (done.returncode, done.stderr.decode(), found and found.logits.tolist()) == (0, "", SMALL_LOGITS)


def test_the_probe_gets_every_row_from_llama_cli(cpu_build, canary, tmp_path):
    """llama-cli allows a batch only one row for each sequence."""
    request = Request(TEXT, plan.batches(plan.Case("rows", None, 8)), 1)
    argv = [cpu_build / "llama-cli", "-m", canary, "-p", "Hi", "-st", "-c", 768, "-np", plan.SEQUENCES, "-t", 1]
    done, found = run_with_probe([*argv, "--no-warmup"], tmp_path, request)
    assert (done.returncode, found and len(found.logits)) == (0, len(found.tokens))


def test_a_thread_that_waits_for_watch_holds_up_no_other(app, canary):
    with traced(app, "load", canary, 0, "beside", "free", "fork") as (program, _, listener):
        listener.settimeout(30)
        with next_call(listener) as first:
            assert first
        with next_call(listener) as second:
            program.communicate(b"\n", timeout=10)
        assert (program.returncode, second.load != first.load) == (0, True)


def test_signals_do_not_prolong_the_wait_and_a_timeout_is_reported(app, canary, tmp_path):
    impatient = build_library("trace", tmp_path, "-DLONGEST_WAIT_MS=200")
    with traced(app, "ticks", "load", canary, 0, library=impatient) as (program, tracer, _):
        assert (program.wait(10), len(tracer.read().models)) == (0, 1)
        assert "did not answer" in tracer.why_incomplete()


def test_signals_do_not_end_the_wait(app, canary):
    with traced(app, "ticks", "load", canary, 0) as (program, tracer, listener):
        listener.settimeout(30)
        with next_call(listener), pytest.raises(subprocess.TimeoutExpired):
            program.wait(0.5)
        assert (program.wait(10), len(tracer.read().models), tracer.why_incomplete()) == (0, 1, None)


@pytest.mark.parametrize(("graph", "is_complete"), [("product", True), ("shift", True), ("unmarked", False)])
def test_a_graph_whose_products_all_seem_skipped_makes_the_trace_incomplete(cpu_build, headers, graph, is_complete):
    libraries = [f"-L{cpu_build}", f"-Wl,-rpath,{cpu_build}", "-lggml-cpu", "-lggml-base"]
    compile_c(ROOT / "tests/support/graph_app.c", f"-I{headers[1]}", "-o", "graph", *libraries)
    with traced("./graph", graph) as (program, tracer, listener):
        answer_until_the_end(program, listener)
        assert (program.returncode, len(tracer.read().stray_graphs)) == (0, int(is_complete))
        assert tracer.why_incomplete() is None if is_complete else "no matrix product" in tracer.why_incomplete()
