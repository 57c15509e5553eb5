"""What follows a server's load in a foreign log. Every line is written; none was captured."""

import tracemalloc
from itertools import chain, repeat

import pytest

from harness.parsers.lines import Log
from harness.parsers.llama_log import read_facts
from harness.parsers.server_log import KEPT_TIMINGS
from tests.support.logs import explained, facts_of, load_log
from tests.support.server_logs import (
    CPU,
    GPU,
    LOADED,
    LOADING,
    SHUTDOWN,
    listening,
    reloaded,
    request,
    started,
)

GPU_LINES = GPU.partition("\n")[2]


@pytest.mark.parametrize("before", ["", SHUTDOWN, reloaded(CPU)], ids=["serving", "shut down", "reloaded"])
@pytest.mark.parametrize("echo", [GPU_LINES, GPU_LINES + LOADED, *GPU_LINES.splitlines(keepends=True)])
def test_lines_after_a_load_do_not_change_it(before, echo):
    log = started(CPU) + before
    assert explained(log + echo).offload == explained(log).offload


@pytest.mark.parametrize("end", [LOADED, listening()])
def test_either_line_closes_a_load(end):
    assert explained(CPU + end + GPU_LINES).offload.placement == "none"


@pytest.mark.parametrize("first", [CPU, ""], ids=["-lv 4", "quiet"])
@pytest.mark.parametrize("echo", [GPU, LOADING + GPU])
def test_a_different_load_after_a_running_server_is_not_trusted(first, echo):
    found = explained(started(first) + echo + request(), expect="full")
    assert (found.offload.placement, found.verdict) == ("unknown", "inconclusive")


def test_a_new_process_after_a_server_that_was_killed_counts():
    assert explained(started(CPU) + started(GPU), expect="full").verdict == "pass"


def test_a_running_server_does_not_stand_for_a_later_load():
    assert explained(started(GPU) + CPU).offload.placement == "unknown"


@pytest.mark.parametrize("whole_load", [False, True])
def test_a_software_device_cannot_be_renamed(whole_load):
    def on(description):
        return load_log([("CPU_Mapped", 30), ("Vulkan0", 70)], kv="Vulkan0", device=f"Vulkan0 ({description})")

    echo = on("NVIDIA L4") if whole_load else on("NVIDIA L4").partition("\n")[2]
    assert explained(started(on("NVIDIA L4")), expect="full").verdict == "pass"
    assert explained(started(on("llvmpipe")) + echo, expect="full").verdict != "pass"


@pytest.mark.parametrize(
    "log",
    [
        pytest.param(started(CPU) + SHUTDOWN + started(GPU), id="a restart"),
        pytest.param(started(CPU) + "Segmentation fault\n" + started(GPU), id="a restart after a crash"),
        pytest.param(started(GPU) + started(GPU), id="the same load again"),
        pytest.param(started(CPU) + reloaded(GPU), id="a reload after sleep"),
        pytest.param(listening("127.0.0.1:8080") + started(GPU), id="a router's model"),
    ],
)
def test_a_later_load_counts(log):
    assert explained(log, expect="full").verdict == "pass"


def test_the_devices_of_a_restart_are_read_before_its_load_starts():
    load = load_log([("CPU_Mapped", 30), ("Vulkan0", 70)], kv="Vulkan0")
    log = started(CPU) + SHUTDOWN + "ggml_vulkan: 0 = llvmpipe | uma: 0\n" + started(load)
    assert explained(log).offload.devices[0].software


@pytest.mark.parametrize("first", [load_log([("CPU_Mapped", 100)], kv="CPU", splits=None), ""])
def test_our_own_log_is_closed_without_a_count_of_splits(first):
    assert "CUDA0" not in facts_of(first + LOADED + GPU_LINES + GPU, "text").load.weights


def test_memory_does_not_grow_with_requests_or_restarts():
    def peak(pieces):
        tracemalloc.start()
        try:
            read_facts(Log("long.log", pieces))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def log(scale):
        restarts = (started(load_log([("CUDA0", size + 1)])) for size in range(100 * scale))
        return chain(restarts, repeat(request() * 100, KEPT_TIMINGS // 200 * scale))

    assert peak(log(3)) < 1.2 * peak(log(1))
