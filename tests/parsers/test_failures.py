"""Failures of runs and builds."""

import csv
import gzip
import io
import json
from typing import get_args

import pytest

from harness import explain
from harness.parsers import build_failures
from harness.parsers.lines import Log, any_of, scan
from harness.parsers.rules.model import DOWNLOADS
from harness.parsers.troubles import RUN_RULES
from harness.parsers.wording import Program, Shown, worded
from tests.support.failure_lines import NO_DRAFTING, SAMPLES, STOP, WARNING_SAMPLES
from tests.support.logs import WRAPPINGS, explained, load_log

FULL = load_log([("CPU_Mapped", 30), ("CUDA0", 70)])

WARNINGS = """\
-- Could NOT find OpenSSL (missing: OPENSSL_INCLUDE_DIR)
CMake Warning at CMakeLists.txt:9 (find_package):
  Could not find a package configuration file provided by "DNNL" with any of
-- Performing Test HAVE_FEATURE - Failed
[12/347] Building CXX object src/CMakeFiles/llama.dir/error.cpp.o
/src/llama.cpp:120:5: warning: unused variable 'error' [-Wunused-variable]
  120 |     if (!buffer) { throw std::runtime_error("unable to allocate CPU buffer"); }
/src/ggml.h:8: warning: "MIN" redefined
/src/ggml.h:7: note: this is the location of the previous definition
/src/llama.cpp:130:   required from here
In file included from /src/llama.cpp:1:
/src/ggml.h:9:3: note: in expansion of macro 'GGML_ASSERT'
/src/llama.cpp:121:5: warning: 'std::bad_alloc' is caught by value [-Wcatch-value=]
/src/ggml-cuda.cu(77): warning #177-D: variable "err" was declared but never referenced
      GGML_LOG_ERROR("CUDA error: %s\\n", msg);
      GGML_ASSERT(err == 0);
"""


@pytest.mark.parametrize(("class_", "line", "words"), SAMPLES, ids=[words for _, _, words in SAMPLES])
def test_a_sample(class_, line, words):
    for log in (line + "\n", WRAPPINGS["Docker JSON"](line)):
        found = explained(log)
        assert (found.verdict, found.failure.class_) == ("fail", class_)
        assert words in found.failure.summary
        assert line.split("\n")[-1].strip() in [cited.text for cited in found.failure.evidence]


def test_every_rule_decides_a_sample():
    failures = [explained(line).failure for _, line, _ in SAMPLES]
    failures += [explained(after_a_load(class_, line), expect="full").failure for class_, line in WARNING_SAMPLES]
    for rule in (*RUN_RULES, *build_failures._CAUSES, build_failures._UNKNOWN_CAUSE):
        start = rule.summary.partition("{")[0]
        hints = [worded(rule.hint, each, Shown(frozenset())) for each in get_args(Program)]
        given = (each.hint.split(". ") for each in failures if each.summary.startswith(start))
        assert any(all(part in hint for part in parts) for parts in given for hint in hints), rule.summary


def after_a_load(class_, line):
    """Remote devices are looked for before the load."""
    return f"{line}\n{FULL}" if class_ == "device" else f"{FULL}{line}\n"


@pytest.mark.parametrize(("class_", "line"), WARNING_SAMPLES)
def test_a_good_load_does_not_excuse_a_warning_that_changes_the_result(class_, line):
    assert explained(after_a_load(class_, line), expect="full").failure.class_ == class_


@pytest.mark.parametrize(
    "line",
    [
        "warmup: WARNING: the mmproj graph uses unsupported operators by the backend",
        "warmup: WARNING: the CLIP graph uses unsupported operators by the backend",
        "warmup: flash attention is not supported by the current backend; falling back to CPU (performance will be",
    ],
)
@pytest.mark.parametrize("before", ["", "main: model loaded\n"], ids=["warm-up", "first image"])
def test_a_projector_with_operations_on_the_cpu_is_not_full(line, before):
    loaded = f"{FULL}clip_ctx: CLIP using CUDA0 backend\n{before}"
    assert explained(loaded, expect="full").verdict == "pass"
    failure = explained(f"{loaded}{line}\n", expect="full").failure
    assert (failure.class_, failure.evidence[-1].text) == ("placement", line)
    assert explained(f"{loaded}{line}\n").verdict == "pass"


def test_a_warning_that_is_said_only_in_the_dry_run():
    dry_run = load_log([("CPU", 0), ("CUDA0", 0)])
    dense = "graph: unified KV cache with n_seq_max > 1; MSA needs per-sequence streams -> running DENSE attention.\n"
    assert "dense attention" in explained(dry_run + dense + FULL, expect="full").failure.summary
    assert explained(dry_run + dense + FULL + FULL, expect="full").verdict == "pass"  # another process


def test_a_failed_download_explains_the_load_without_a_file():
    log = "GET failed (404): no\nsrv    load_model: loading model 'a/b'\n"
    no_file = "llama_model_load_from_file_impl: exactly one out metadata, path_model, and file must be defined\n"
    assert "mirror" in explained(log + no_file).failure.hint
    assert explained(log + "unable to allocate CUDA0 buffer\n").failure.class_ == "allocation"


@pytest.mark.parametrize(
    "line",
    [
        "warning: no usable GPU found, --gpu-layers option will be ignored",
        "warning: not compiled with GPU offload support, --n-gpu-layers option will be ignored",
        "warning: llama.cpp was compiled without support for GPU offload. Setting the main GPU has no effect.",
    ],
)
def test_a_build_without_a_gpu_is_named_in_each_wording(line):
    assert "-DGGML_CUDA=ON" in explained(f"{line}\n", expect="full").doubt
    failure = explained(f"{line}\n       eval time =     100.00 ms /    10 tokens\n", expect="full").failure
    assert (failure.class_, "-DGGML_CUDA=ON" in failure.hint) == ("placement", True)


def test_an_unknown_error_is_quoted():
    found = explained("0.00.154.295 E novel_function: the flux ran out\n")
    assert (found.verdict, "the flux ran out" in found.doubt) == ("inconclusive", True)


@pytest.mark.parametrize(
    "line",
    [
        "ValueError: could not broadcast input array",
        'level=ERROR source=server.go:807 msg="post predict" error="EOF"',
        "panic: runtime error: index out of range",
        "main: failed to eval",
        "llama_eval: failed to eval",
        "fatal error: concurrent map writes",
        "Exception caught at file:ggml-sycl.cpp, line:3411",
        '[GIN] 2026/01/02 - 03:04:05 | 500 | 1.5s | 127.0.0.1 | POST "/api/chat"',
        "srv log_server_r: done request: POST /v1/chat/completions 127.0.0.1 500",
        'INFO: 127.0.0.1:5000 - "POST /v1/chat/completions HTTP/1.1" 502 Bad Gateway',
        "ERR Server error method=POST status=500",
        "Error: POST predict: EOF",
        "AssertionError",
        "Exception: no reply",
        "jinja2.exceptions.TemplateNotFound: chat",
        "recv failed (bytes_recv=0, size_to_recv=8)",
        "send failed (bytes_sent=0, size_to_send=1)",
        'got exception: {"error":{"code":500,"message":"Value is not callable"}}',
    ],
)
def test_an_unknown_error_after_a_good_load_is_no_pass(line):
    found = explained(f"{FULL}{line}\n", expect="full")
    assert (found.verdict, line in found.doubt) == ("inconclusive", True)


def test_advice_is_in_the_words_of_the_program():
    line = "ValueError: Failed to create llama_context\nfailed to allocate buffer for kv cache\n"
    assert "n_ctx" in explained(line).failure.hint
    assert "(-c)" in explained(line.partition("\n")[2]).failure.hint


def as_csv(lines):
    csv.writer(text := io.StringIO()).writerows([("timestamp", "message", "host"), *((1, line, "h") for line in lines)])
    return text.getvalue().encode()


@pytest.mark.parametrize(
    "export",
    [
        lambda lines: gzip.compress("".join(f"{line}\n" for line in lines).encode()),
        lambda lines: "".join(json.dumps({"ts": 1, "body": {"text": line}}) + "\n" for line in lines).encode(),
        lambda lines: "".join(json.dumps({"time": 1, "content": line}) + "\n" for line in lines).encode(),
        lambda lines: (json.dumps({"message": "\n".join(lines)}) + "\n").encode(),
        as_csv,
    ],
    ids=["gzip", "JSON lines", "content", "joined lines", "CSV"],
)
def test_an_exported_log_is_read(export):
    assert explain(io.BytesIO(export(FULL.splitlines())), expect="full").verdict == "pass"
    assert explain(io.BytesIO(export([*FULL.splitlines(), "Aborted"])), expect="full").failure.class_ == "crash"


def test_an_export_in_a_form_that_cannot_be_read_is_named():
    records = [{"time": f"2026-01-01T10:00:{at:02}Z", "message": line} for at, line in enumerate(FULL.splitlines())]
    assert "JSON array on one line" in explained(json.dumps(records)).doubt
    assert "newest line first" in explained("".join(json.dumps(each) + "\n" for each in reversed(records))).doubt


@pytest.mark.parametrize(
    "line",
    [
        "ggml_vulkan: Failed to allocate pinned memory (vk::Device::allocateMemory: ErrorOutOfDeviceMemory)",
        "ggml_vulkan: vk::Device::allocateMemory: ErrorOutOfHostMemory",
        "graph_reserve: failed to allocate compute buffers",
        "ggml_vulkan: No devices found.",
        "print_info: general.name     = Segmentation fault",
        "llama_model_loader: - kv   2: general.description str = CUDA error: none",
        'srv  log_server_r: request: {"messages":[{"content":"What is a Segmentation fault?"}]}',
    ],
)
def test_a_load_that_gets_past_a_line_has_not_failed(line):
    assert explained(FULL.replace("sched_reserve", line + "\nsched_reserve"), expect="full").verdict == "pass"


@pytest.mark.parametrize("before", ["", "." * 20, "." * 20 + "\n"])
def test_a_failure_after_the_weights_is_still_one(before):
    for class_, line, _ in SAMPLES:
        is_of_a_download = any(rule.regex.search(line) for rule in DOWNLOADS)  # the model is there, after all
        if class_ in ("crash", "model-file", "allocation") and not is_of_a_download:
            assert explained(FULL + before + line + "\n", expect="full").failure.class_ == class_, line


@pytest.mark.parametrize(
    "line",
    [
        "llama.service: Main process exited, code=killed, status=15/TERM",
        "llama.service: Main process exited, code=killed, status=2/INT",
        "##[error]Process completed with exit code 130.",
        "llama-1 exited with code 143",
        "the runner exited with code -2",
        "Command terminated by signal 15",
        "nginx: signal 1 (SIGHUP) received, reconfiguring",
        "write: Broken pipe",
        "llama runner process has terminated: signal: terminated",
        "make: *** [Makefile:3: serve] Interrupt",
        "MESA-INTEL: warning: ../src/intel/vulkan/anv_formats.c:12: FINISHME: support more formats",
        "proxy: Request Aborted",
        "srv    operator(): instance name=qwen exited with status 0",
        "+ trap cleanup SIGINT SIGTERM SIGABRT",
        "installing a handler for SIGSEGV",
        "A segmentation fault happens when a program touches memory that it does not own.",
        'level=DEBUG source=server.go:432 msg="llama runner terminated" error="signal: killed"',
        "TypeError: 'NoneType' object is not callable",
        'got exception: {"error":{"code":400,"message":"Missing model"}}',
        "[CI] upload FAILED: retrying",
        "indexer: Failed to build the index, retrying",
        "recv failed (bytes_recv=0, size_to_recv=1)",
        NO_DRAFTING,
        "srv log_server_r: request: GET /health 127.0.0.1 503",
        '[GIN] 2026/01/02 - 03:04:05 | 200 | 500.1ms | 127.0.0.1 | POST "/api/chat"',
        "Exception ignored in: <function Llama.__del__>\nTraceback (most recent call last):",
        "asyncio.exceptions.CancelledError",
        "Segmentation faults happen when a pointer is wrong.",
        "llama.service: Killing process 123 (cuda-EvtHandlr) with signal SIGKILL.",
        "make: *** [Makefile:3: serve] Error 130",
        "make: [Makefile:3: clean] Error 1 (ignored)",
    ],
)
def test_a_clean_stop_or_another_programs_line_is_no_failure(line):
    assert explained(FULL + line + "\n", expect="full").verdict == "pass"


def test_a_server_gets_over_a_request_that_is_too_long():
    refused = "srv    send_error: task id = 1, error: request (900 tokens) exceeds the available context size\n"
    answered = "       eval time =     100.00 ms /    10 tokens\n"
    assert explained(FULL + refused + answered, expect="full").verdict == "pass"
    assert explained(FULL + refused + answered + refused).failure.class_ == "output"
    assert explained(FULL + refused + "Segmentation fault\n").failure.class_ == "crash"


def test_the_totals_at_a_tools_exit_are_no_answer():
    log = FULL + "llama_decode: failed to decode, ret = -1\nllama_perf_context_print: eval time = 0.00 ms / 1 runs\n"
    assert explained(log, expect="full").failure.class_ == "usage"
    assert explained("Model metadata: {}\n" + log, expect="full").failure is None  # llama-cpp-python's next reply


@pytest.mark.parametrize(("splits", "verdict"), [(2, "pass"), (4, "pass"), (98, "inconclusive")])
def test_a_split_in_each_block_may_be_attention_on_the_cpu(splits, verdict):
    shape = ["print_info: n_embd = 1024", "print_info: n_vocab = 1024"]
    log = load_log([("CPU_Mapped", 2), ("CUDA0", 70)], claim="49/49", extra=shape, splits=splits)
    found = explained(log, expect="full")
    assert (found.offload.placement, found.verdict) == ("full", verdict)
    assert explained(log).verdict == "pass"


def test_make_does_not_turn_a_failed_run_into_a_failed_build():
    assert explained(FULL + "CUDA error: out of memory\nmake: *** [run] Error 1\n").failure.class_ == "allocation"


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_healthy_build_is_no_failure(wrapping):
    found = explained(WRAPPINGS[wrapping](WARNINGS))
    assert (found.verdict, found.failure) == ("inconclusive", None)
    assert "--bin-dir" in found.doubt
    assert "-lv 4" not in found.doubt


def test_a_quiet_run_after_a_build_is_told_the_flag():
    assert "-lv 4" in explained(WARNINGS + "srv  llama_server: model loaded\n").doubt


def test_a_line_after_a_heading_is_read_once():
    lines = scan(Log("-", ["a\nCMake Error\nCMake Error\nwhy\nb\nlast last"]), any_of(["CMake Error", "last"]))
    assert [line.number for line in lines if line.text] == [2, 3, 4, 5, 6]


def test_the_first_real_error_among_thousands_of_warnings():
    before = WARNINGS * 400
    errors = "FAILED: a.o\n/src/a.cpp:7:1: error: 'first' was not declared\n/src/a.cpp:8:1: error: second\n"
    failure = explained(before + errors + WARNINGS * 100 + STOP).failure
    assert (failure.class_, failure.stage) == ("build-environment", "build")
    assert "'first' was not declared" in failure.summary
    assert [cited.line for cited in failure.evidence] == [before.count("\n") + 2]


def test_ollamas_search_for_another_vendors_driver_is_no_failure():
    line = 'level=INFO msg="Unable to load cudart library: libcuda.so.1: cannot open shared object file"\n'
    assert explained(FULL + line, expect="full").verdict == "pass"
