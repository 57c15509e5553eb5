"""Failures of runs and builds. Every line is written from a program's format strings; none was captured."""

import pytest

from harness.parsers import build_failures, run_failures
from harness.parsers.lines import Log, any_of, scan
from tests.support.logs import WRAPPINGS, explained, load_log

FULL = load_log([("CPU_Mapped", 30), ("CUDA0", 70)])
LOADING = "llama_model_load: error loading model: "
CONTEXT = "llama_init_from_model: failed to initialize the context: "
STOP = "\nninja: build stopped: subcommand failed.\n"
CMAKE = "CMake Error at CMakeLists.txt:9 (find_package):\n  "

# For each class: a line, and words of the summary that it must give.
RUN_SAMPLES = {
    "runtime-environment": [
        ("llama: error while loading shared libraries: libcuda.so.1: cannot open shared object file", "libcuda.so.1"),
        ("dyld[12]: Library not loaded: @rpath/libllama.dylib", "@rpath/libllama.dylib is missing"),
        ("FileNotFoundError: Shared library with base name 'llama' not found", "llama is missing"),
        ("./llama-cli: /lib/libc.so.6: version `GLIBC_2.38' not found (required by ./llama-cli)", "lacks GLIBC_2.38"),
        ("Illegal instruction (core dumped)", "this CPU lacks"),
        ("zsh: illegal hardware instruction  ./llama-cli", "this CPU lacks"),
        ("##[error]Process completed with exit code 132.", "this CPU lacks"),
        ("srv  start: couldn't bind HTTP server socket, hostname: localhost, port: 9931", "port is in use"),
    ],
    "usage": [
        ("error: invalid argument: --n-parallel", "the option --n-parallel"),
        ('error while handling argument "-fa": expected value for argument', 'rejected "-fa"'),
        ('error while handling argument "-dev": invalid device: CPU', 'rejected "-dev"'),
    ],
    "model-file": [
        (LOADING + "llama_model_loader: failed to load GGUF split from m-2.gguf", "shard m-2.gguf"),
        ("gguf_init: invalid magic characters: 'vers', expected 'GGUF'", "LFS pointer"),
        ("gguf_init: invalid magic characters: '<!DO', expected 'GGUF'", "not a GGUF"),
        ("gguf_init_from_file: failed to open GGUF file 'm.gguf' (Permission denied)", "m.gguf cannot be opened"),
        ("gguf_init: failed to read tensor info", "truncated"),
        (LOADING + "read error: Input/output error", "did not load: read error"),
        ("ValueError: Failed to load model from file: m.gguf", "did not load"),
        ("srv    load_model: failed to load multimodal model, 'mm.gguf'", "multimodal model did not load"),
        ("srv    load_model: failed to load draft model, 'd.gguf'", "draft model did not load"),
        ("common_init_from_params: failed to apply lora adapter 'l.gguf'", "lora adapter did not load"),
    ],
    "model-compatibility": [
        (LOADING + "unknown model architecture: 'novel'", "architecture novel"),
        (LOADING + "error loading model vocabulary: unknown pre-tokenizer type: 'novel'", "tokenizer novel"),
        ("gguf_init: tensor 'output.weight' has invalid ggml type 99. should be in [0, 42)", "ggml type 99"),
        ("common_chat_templates_init: error: Unknown method: items", "chat template: Unknown method"),
        (LOADING + "missing tensor 'output.weight'", "missing tensor 'output.weight'"),
        (LOADING + "key not found in model: general.architecture", "general.architecture"),
    ],
    "allocation": [
        (CONTEXT + "failed to allocate buffer for kv cache", "KV cache"),
        (LOADING + "unable to allocate Vulkan0 buffer", "weights"),
        (CONTEXT + "failed to allocate compute tg buffers", "compute buffer"),
        ("CUDA error: out of memory", "memory ran out"),
        ("  what():  vk::Device::allocateMemory: ErrorOutOfDeviceMemory", "memory ran out"),
        ("ggml_aligned_malloc: insufficient memory (attempted to allocate 900.00 MB)", "memory ran out"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=12.batch.", "memory ran out"),
        ("llama.service: Failed with result 'oom-kill'.", "memory ran out"),
    ],
    "device": [
        ('error while handling argument "-dev": invalid device: CUDA3', "no device CUDA3"),
        ("CUDA error: the provided PTX was compiled with an unsupported toolchain.", "no code for this GPU"),
        ("  what():  vk::Queue::submit: ErrorDeviceLost", "failed: ErrorDeviceLost"),
        ("Memory access fault by GPU node-1 (Agent handle: 0x1) on address 0x2.", "Memory access fault"),
        ("ggml_metal_synchronize: error: command buffer 0 failed with status 5", "command buffer 0"),
        ("ggml_cuda_init: failed to initialize ROCm: no ROCm-capable device is detected", "did not start: ROCm"),
        ("ggml_vulkan: Invalid device index 3 in GGML_VK_VISIBLE_DEVICES.", "Invalid device index 3"),
        ("ggml_sycl_init: no SYCL device available: none", "SYCL has no usable device"),
    ],
    "output": [("main: prompt is too long (900 tokens, max 508)", "does not fit")],
    "crash": [
        ("/src/ggml.c:12: GGML_ASSERT(a->ne[0] == b->ne[0]) failed", "crashed: GGML_ASSERT(a"),
        ("GGML_ASSERT: ggml.c:12: false", "crashed: GGML_ASSERT"),
        ("zsh: segmentation fault  ./llama-cli", "segmentation fault"),
        ("run.sh: line 3:  4321 Aborted                 (core dumped) ./llama-cli", "Aborted"),
        ("llama.service: Main process exited, code=dumped, status=11/SEGV", "11/SEGV"),
        ("llama-1 exited with code 139", "139"),
        ("/src/ggml-cuda/cpy.cu:12: ggml_cuda_cpy: unsupported type combination", "aborted at cpy.cu:12: ggml_cuda"),
        ("C:\\src\\common\\sampling.cpp:12: unknown sampler", "aborted at sampling.cpp:12"),
        ("llama-server: /src/a.cpp:12: void f(): Assertion `n > 0' failed.", "crashed: Assertion `n > 0'"),
        ("Assertion failed: (n > 0), function f, file a.cpp, line 12.", "crashed: Assertion failed"),
        ("Aborted", "crashed: Aborted"),
        ("srun: error: node1: task 0: Bus error", "crashed: Bus error"),
        ("llama.service: Main process exited, code=killed, status=6/ABRT", "6/ABRT"),
        ("llama.service: Main process exited, code=killed, status=11/SEGV", "killed, status=11/SEGV"),
        ("##[error]Process completed with exit code 139.", "exit code 139"),
        ("fish: Job 1, './llama-cli' terminated by signal SIGABRT (Abort)", "SIGABRT"),
        ("##[error]Process completed with exit code 137.", "was killed"),
        ("srv    load_model: failed to create MTP context", "could not be made"),
        ("srv  llama_server: exiting due to model loading error", "before it was ready"),
        ("Error: the server exited before becoming ready", "before it was ready"),
        ("Killed", "was killed"),
        ("run.sh: line 3:  4321 Killed                  ./llama-cli", "was killed"),
        ("llama_decode: failed to decode, ret = -3", "could not be computed"),
        (CONTEXT + "n_seq_max must be <= 256", "could not be made: n_seq_max"),
        ("ValueError: Failed to create llama_context", "could not be made"),
    ],
}
BUILD_SAMPLES = [
    ("g++-13: fatal error: Killed signal terminated program cc1plus", "compiler was killed"),
    ("c++: internal compiler error: Killed (program cc1plus)", "compiler was killed"),
    ("a.cpp:9:1: fatal error: error writing to /tmp/a.s: No space left on device", "disk is full"),
    (CMAKE + "CUDA Toolkit not found", "nvcc"),
    ("make: nvcc: No such file or directory", "toolkit (nvcc)"),
    ("host_config.h:143:2: error: #error -- unsupported GNU version!", "too new"),
    ("nvcc fatal   : Unsupported gpu architecture 'compute_120'", "architecture compute_120"),
    ("a.cpp:1:2: error: no member named 'Novel' in namespace 'vk'", "headers are too old"),
    (CMAKE + 'Could not find a package configuration file provided by "hipblas" with any', "did not find hipblas"),
    (CMAKE + "No CMAKE_CXX_COMPILER could be found.", "compiler does not work"),
    ("LINK : fatal error LNK1104: cannot open file 'ggml.lib'", "LNK1104"),
    ("ptxas fatal   : Ptx assembly aborted due to errors", "ptxas fatal"),
    ("/tmp/cc1.s:123: Error: unsupported instruction `vpdpbusd'", "unsupported instruction"),
    ("{standard input}:123: Error: no such instruction: `vpdpbusd'", "no such instruction"),
    ("FAILED: [code=1] src/CMakeFiles/llama.dir/llama.cpp.o", "failed: FAILED"),
    ("Makefile:2: *** The Makefile build is deprecated.  Stop.", "deprecated"),
]
SAMPLES = [(class_, *sample) for class_, samples in RUN_SAMPLES.items() for sample in samples]
SAMPLES += [("build-environment", *sample) for sample in BUILD_SAMPLES]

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
    for rule in (*run_failures.FATAL, *run_failures.NO_DEVICE, *build_failures._CAUSES, build_failures._UNKNOWN_CAUSE):
        start = rule.summary.partition("{}")[0]
        assert any(each.hint == rule.hint and each.summary.startswith(start) for each in failures), rule.summary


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
        if class_ in ("crash", "model-file", "allocation"):
            assert explained(FULL + before + line + "\n", expect="full").failure.class_ == class_, line


@pytest.mark.parametrize(
    "line",
    [
        "llama.service: Main process exited, code=killed, status=15/TERM",
        "llama.service: Main process exited, code=killed, status=2/INT",
        "##[error]Process completed with exit code 130.",
        "llama-1 exited with code 143",
        "llama runner process has terminated: signal: terminated",
        "make: *** [Makefile:3: serve] Interrupt",
        "MESA-INTEL: warning: ../src/intel/vulkan/anv_formats.c:12: FINISHME: support more formats",
        "proxy: Request Aborted",
        "[CI] upload FAILED: retrying",
        "indexer: Failed to build the index, retrying",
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


def test_a_heading_whose_reason_is_wanted_too_is_read_once():
    lines = scan(Log("-", ["a\nCMake Error\nCMake Error\nwhy\nb\nlast last"]), any_of(["CMake Error", "last"]))
    assert [line.number for line in lines if line.text] == [2, 3, 4, 6]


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
