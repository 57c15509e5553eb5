"""Whether advice fits what the log shows. Every line is written from a format string; none was captured."""

import textwrap

import pytest

from harness.parsers.lines import Log
from harness.parsers.router_log import owned_runs
from tests.support.logs import WRAPPINGS, explained, load_log

FULL = load_log([("CPU_Mapped", 30), ("CUDA0", 70)])
PARTIAL = load_log([("CPU_Mapped", 60), ("CUDA0", 40)], claim="2/5")
ON_THE_CPU = "load_tensors:   CPU_Mapped model buffer size =   100.00 MiB\n"
LOADED = "srv  llama_server: model loaded\n"
ANSWER = "       eval time =     100.00 ms /    10 tokens\n"
KILLED = "kernel: Memory cgroup out of memory: Killed process 7 (llama-server)\n"
NO_GRAPH = "llama_init_from_model: failed to initialize the context: failed to allocate compute pp buffers\n"
NO_CACHE = "llama_init_from_model: failed to initialize the context: failed to allocate buffer for kv cache\n"
RETRY = "llama_context: compute buffer allocation failed, retrying without pipeline parallelism\n"
OLLAMA = 'time=1 level=INFO source=server.go:1 msg="{}"\n'


def unreserved(buffer):
    return f"ggml_gallocr_reserve_n_impl: failed to allocate {buffer} buffer of size 1024\n"


def loading(log):
    return log.partition("sched_reserve")[0]


def advice(log):
    failure = explained(log).failure
    return f"{failure.summary}. {failure.hint}"


@pytest.mark.parametrize(
    "lines",
    [
        KILLED,
        "slurmstepd: error: Detected 1 oom_kill event in StepId=1.batch.\n",
        "  what():  std::bad_alloc\n",
        "llama_model_load: error loading model: unable to allocate CPU_REPACK buffer\n",
        "llama_model_load: error loading model: unable to allocate ROCm_Host buffer\n",
        "llama_model_load: error loading model: mmap failed: Cannot allocate memory\n",
        "ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer of size 1024\n" + NO_CACHE,
        "ggml_vulkan: vk::Device::allocateMemory: ErrorOutOfHostMemory\n" + NO_GRAPH,
        unreserved("CUDA_Host") + NO_GRAPH,
        "llama-1 exited with code 137\n",
        "llama_model_load: error loading model: failed to allocate a 4096-byte staging buffer\n",
        "ggml_backend_amx_buffer_type_alloc_buffer: failed to allocate buffer of size 9\n",
        "failed to allocate HBM buffer of size 9\n",
        "output_reserve: failed to allocate output buffer of size 9.00 MiB\n",
        "numpy.core._exceptions._ArrayMemoryError: Unable to allocate 62.6 GiB for an array\n",
        "MemoryError\n",
        'earlyoom[1]: sending SIGTERM to process 7 uid 1 "llama-server": badness 900\n',
        "kernel: oom-kill:constraint=CONSTRAINT_MEMCG,task=llama-server,pid=7\n",
    ],
)
def test_a_host_without_memory_is_never_told_to_offload_less(lines):
    for load in ("", FULL, PARTIAL, ON_THE_CPU, FULL + LOADED):
        said = advice(load + lines)
        assert ("host" in said, "fewer layers" in said, "more layers" in said) == (True, False, load == PARTIAL)
        assert ("--cache-ram" in said) == (load in ("", FULL + LOADED))


@pytest.mark.parametrize(
    "lines",
    [
        "ROCm error: out of memory\n",
        "llama_model_load: error loading model: unable to allocate SYCL0 buffer\n",
        "ggml_vulkan: Device memory allocation of size 1024 failed.\n" + NO_CACHE,
        unreserved("Vulkan1") + NO_GRAPH,
    ],
)
def test_a_device_without_memory_is_never_told_to_take_more(lines):
    said = advice(PARTIAL + LOADED + lines)
    assert all(words in said for words in ("device's memory", "fewer layers"))
    assert not any(words in said for words in ("more layers", "--cache-ram", "host's"))


@pytest.mark.parametrize(
    ("shown", "failure", "words"),
    [
        ("llama_context: flash_attn    = enabled\n", NO_GRAPH, "flash attention on"),
        ("llama_new_context_with_model: flash_attn = 1\n", NO_GRAPH, "flash attention on"),
        ("sched_reserve: Flash Attention was auto, set to disabled\n", NO_GRAPH, "flash attention on"),
        (OLLAMA.format("flash attention enabled but not supported by gpu") + FULL, NO_GRAPH, "flash attention on"),
        (
            "resolve_fused_ops: Flash Attention not supported, set to disabled\n",
            "llama_init_from_model: quantized V cache requires flash_attn to be enabled\n",
            "flash attention on",
        ),
        (
            "llama_init_from_model: flash_attn is not compatible with Grok - forcing off\n",
            "llama_init_from_model: SPLIT_MODE_TENSOR requires flash_attn to be enabled\n",
            "flash attention on",
        ),
        ("llama_kv_cache: size = 8.00 MiB, K (q8_0): 4.00 MiB, V (q8_0): 4.00 MiB\n", NO_CACHE, "quantize"),
        ("srv load_model: prompt cache is disabled - use `--cache-ram N` to enable it\n", LOADED + KILLED, "cache-ram"),
        (OLLAMA.format("llama runner started"), LOADED + KILLED, "cache-ram"),
        ("resolve_fused_ops: Flash Attention enabled\n", NO_GRAPH, "flash attention on"),
        ("llama_context: Flash Attention was auto, set to enabled\n", NO_GRAPH, "flash attention on"),
        ("llama_kv_cache_init: kv_size = 8, type_k = 'q8_0', type_v = 'q8_0', n_layer = 2\n", NO_CACHE, "quantize"),
        ("srv load_model: context checkpoints disabled\n", LOADED + KILLED, "checkpoints"),
        (OLLAMA.format("{Operation:commit FlashAttention:Enabled}") + FULL, NO_GRAPH, "flash attention on"),
        (OLLAMA.format("{Operation:commit KvCacheType:q8_0}") + FULL, NO_CACHE, "quantize"),
        (OLLAMA.format("ollama runner --flash-attn --kv-cache-type q4_0") + FULL, NO_CACHE, "quantize"),
        ("+ llama-server -fa on -m m.gguf\n" + FULL, NO_GRAPH, "flash attention on"),
        ("+ llama-server --cache-ram 0\n" + FULL, LOADED + KILLED, "cache-ram"),
        ("clip_ctx: CLIP using CPU backend\n", "srv process_chun: failed to encode image\n", "no-mmproj-offload"),
        (load_log([("CPU", 100)], claim="0/5"), unreserved("CUDA0") + NO_GRAPH, "fewer layers"),
    ],
)
def test_a_setting_that_is_so_already_or_cannot_be_is_not_advised(shown, failure, words):
    assert words in advice(loading(FULL) + failure)
    assert words not in advice(loading(FULL) + shown + failure)


def test_a_refusal_that_only_follows_auto_does_not_ask_for_flash_attention():
    said = advice("llama_init_from_model: quantized V cache was requested, but this requires Flash Attention\n")
    assert "itself turned flash attention off" in said
    assert "Turn flash" not in said


def test_an_error_that_quotes_a_setting_is_still_an_error():
    assert explained(FULL + LOADED + "RuntimeError: llama-server -fa on went away\n").verdict == "inconclusive"


@pytest.mark.parametrize(
    "lines",
    [
        unreserved("CUDA0") + "main: loading model: m.gguf\n",
        unreserved("CUDA0") + OLLAMA.format("llama runner started in 3 seconds"),
        "cudaMalloc failed: out of memory\nsrv    load_model: loaded multimodal model, 'p.gguf'\n" + LOADED,
    ],
)
def test_a_projector_without_room_is_named_in_any_program(lines):
    assert "the projector's compute buffer" in advice(FULL + "clip_ctx: CLIP using CUDA0 backend\n" + lines)


def test_ollama_fails_when_it_has_no_layout_left_to_try():
    tried = unreserved("CUDA0") + OLLAMA.format("model layout did not fit, applying backoff")
    assert explained(tried + OLLAMA.format("memory layout cannot be allocated")).failure.class_ == "allocation"


def test_an_earlier_start_is_advised_by_its_own_settings():
    found = explained(loading(PARTIAL) + KILLED + FULL)
    assert (found.verdict, "more layers" in found.failed_tries[0].hint) == ("pass", True)


@pytest.mark.parametrize("load", [FULL, "srv    load_model: loading model 'm.gguf'\n"], ids=["verbose", "quiet"])
@pytest.mark.parametrize(
    "after",
    [
        "srv    load_model: loaded multimodal model, 'p.gguf'\n" + LOADED,
        "reserve_compute_meta: graph splits = 1, nodes = 9\nsched_reserve: graph splits = 2\n",
        "warmup: flash attention is enabled\nsrv load_model: loading draft model 'd.gguf'\n" + FULL + LOADED,
        LOADED + ANSWER,
    ],
    ids=["server", "tool", "draft", "answer"],
)
def test_a_buffer_that_nothing_retried_stays_a_failure(load, after):
    log = load + unreserved("Vulkan0") + after
    assert explained(log).failure.class_ == "allocation"
    restart = "srv    load_model: loading model 'other.gguf'\n"
    assert explained(log + restart + LOADED).failure is None


@pytest.mark.parametrize(
    "lines",
    [
        unreserved("ROCm1") + "graph_reserve: failed to allocate compute buffers\n" + RETRY,
        unreserved("CUDA0") + OLLAMA.format("model layout did not fit, applying backoff"),
        "ggml_vulkan: Device memory allocation of size 9 failed.\nggml_vulkan: Failed to allocate pinned memory (x)\n",
        "cudaMalloc failed: out of memory\ninit: failed to allocate the layer input device buffer, using host copies\n",
        "f: async_malloc of 9 bytes failed: backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)\n",
        "ggml_vulkan: Failed to allocate pinned memory.\nggml_vulkan: allocateMemory: ErrorOutOfHostMemory\n",
        "srv alloc: failed to allocate memory for prompt cache state: std::bad_alloc\n",
        "ggml_backend_sched_alloc_splits: failed to allocate graph, reserving (backend_ids_changed = 1)\n",
    ],
)
def test_an_allocation_with_another_way_fails_only_if_that_way_does(lines):
    assert explained(lines).failure is None
    assert explained(FULL + LOADED + lines, expect="full").verdict == "pass"
    assert explained(lines + unreserved("CUDA0") + NO_GRAPH).failure.class_ == "allocation"
    assert explained(FULL + LOADED + "CUDA error: out of memory\n" + "\n" * 30 + lines).verdict == "fail"
    assert explained(FULL + LOADED + KILLED + lines).verdict == "fail"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("failed to load /a/libggml-hip.so: libhipblas.so.3: cannot open shared object file", "toolkit"),
        ("failed to load /a/libggml-cuda.so: libcuda.so.1: cannot open shared object file", "--gpus all"),
        ("failed to initialize backend from /a/libggml-sycl.so: incompatible API version", "one build"),
        (r"failed to load C:\Program Files\a\ggml-cuda.dll: ", "one build"),
    ],
)
def test_a_backend_that_did_not_load_matters_only_if_no_device_took_the_weights(line, words):
    line = f"load_backend: {line}\n"
    assert words in advice(line + ON_THE_CPU + LOADED)
    assert explained(line + load_log([("Vulkan0", 70)], kv="Vulkan0", device="Vulkan0 (Arc)")).verdict == "pass"
    assert explained(line + "  - Vulkan0 : Arc (8 MiB, 8 MiB free)\n" + LOADED).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (
            "/usr/include/bits/mathcalls.h(79): error: exception specification is incompatible with that of previous "
            'function "sinpi" (declared at line 5 of math_functions.h)',
            "glibc",
        ),
        ("nvcc fatal : Unsupported gpu architecture 'compute_120'", "too old for the architecture compute_120"),
        ("host_config.h:143:2: error: #error -- unsupported GNU version! gcc 14 is not supported", "too new"),
        ('Could not find a package configuration file provided by "SPIRV-Headers" with any', "spirv-headers"),
        ('Could not find a package configuration file provided by "hipblas" with any', "did not find hipblas"),
        ("a.cu(1): error: the flux ran out of all its capacity", "error: the flux ran out of all its capacity"),
    ],
)
def test_an_error_is_found_wherever_cmake_has_wrapped_it(error, words):
    for width in (30, 45, 60, 77):
        body = (
            "The output was:\n\n"
            + "#$ PATH=/bin\n\n" * 20
            + textwrap.fill(error, width, break_long_words=False, break_on_hyphens=False)
        )
        log = f"CMake Error at a.cmake:1 (message):\n{textwrap.indent(body, '  ')}\n\n-- Configuring incomplete\n"
        timed = "".join(f"#8 {9 + at / 7:.3f}     {line}" for at, line in enumerate(log.splitlines(keepends=True)))
        for form in (timed, *(wrap(log) for wrap in WRAPPINGS.values())):
            assert words in advice(form), form


def test_joining_lines_does_not_blame_an_optional_package():
    log = "CMake Error at a.cmake:1 (message):\n  no flux\n-- Found Git\n-- Could NOT find CURL\n-- Could NOT find X\n"
    assert "no flux" in advice(log)
    assert "no flux" in advice(log + "CMake Warning at b.txt:2 (message):\n  Could NOT find OpenSSL\n")


@pytest.mark.parametrize("gap", [":\n      error: {} has", ": error: {}\n      has"])
@pytest.mark.parametrize("name", ["'spv'", "\u2018spv\u2019", "\u2018spv\u2019".encode().decode("cp1252")])
def test_an_error_is_found_wherever_uv_has_wrapped_it(gap, name):
    log = f"Failed to build `llama-cpp-python==0.3`\n      /a/b.cpp:2:4{gap.format(name)} not been declared\n"
    assert "spirv-headers" in advice(log)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('level=INFO stderr="error: invalid argument: --mlock"', "--load-mode mmap+mlock"),
        ('error while handling argument "--log-colors": expected value for argument', "--log-colors on"),
        ("error while handling argument \"-co\": error: unknown value for --color: '-c'", "--color on"),
        ("error: invalid argument: -dio", "--load-mode dio"),
        ("error: invalid parameter for argument: -mmp", "--load-mode"),
        ("error: invalid argument: --defrag-thold", "Leave it out"),
        ('error while handling argument "--draft-max": the argument has been removed.', "--spec-draft-n-max"),
        ('error while handling environment variable "LLAMA_ARG_DRAFT_MIN": the argument has', "--spec-draft-n-min"),
        ("error while handling argument \"-fa\": error: unknown value for --flash-attn: '-c'", "--flash-attn on"),
    ],
)
def test_a_flag_gets_its_replacement(line, words):
    assert words in explained(f"{line}\n").failure.hint


@pytest.mark.parametrize("line", ["Killed", "Aborted", "Hangup", "AssertionError"])
def test_a_line_may_end_in_several_carriage_returns(line):
    for log in (f"{line}\r\r\r\n", WRAPPINGS["Docker JSON"](f"{line}\r\r\n")):
        assert explained(FULL.encode() + (log if isinstance(log, bytes) else log.encode())).verdict != "pass"


def test_a_bad_value_is_not_blamed_on_a_newer_build():
    assert explained('error while handling argument "--draft-max": stoi\n').failure.hint.startswith("Check the value")


@pytest.mark.parametrize(
    "kill",
    [
        "kernel: Out of memory: Killed process 7 ({}) total-vm:9kB\n",
        "kernel: oom-kill:constraint=CONSTRAINT_NONE,task_memcg=/user.slice,task={},pid=7\n",
        'earlyoom[1]: sending SIGTERM to process 7 uid 1 "{}": badness 900\n',
    ],
)
def test_the_kill_of_another_program_is_no_failure_of_a_server_that_goes_on(kill):
    other, own = kill.format("firefox"), kill.format("llama-server")
    assert explained(FULL + LOADED + other + ANSWER).verdict == "pass"
    for lines in (other, ANSWER + other, own + ANSWER, other + own + ANSWER):
        assert "host's memory ran out" in advice(FULL + LOADED + lines)


@pytest.mark.parametrize("line", ["failed to allocate compute buffer", "failed to allocate KV buffer of size 9"])
def test_an_allocation_without_an_owner_is_not_called_the_devices(line):
    assert "device" not in explained(f"{FULL}init: {line}\n").failure.summary


def test_a_projector_that_is_loaded_before_its_model_is_not_mended_by_that_load():
    projector = "clip_ctx: CLIP using CUDA0 backend\n" + unreserved("CUDA0") + "warmup: flash attention is enabled\n"
    assert "the projector's compute buffer" in advice(projector + FULL + LOADED)
    assert explained(projector + FULL + LOADED + FULL + LOADED).verdict == "pass"
    assert explained(projector + LOADED + FULL + LOADED).verdict == "pass"


def test_a_crash_loop_is_counted():
    assert "3 earlier starts" in advice((FULL + "Segmentation fault\n") * 3 + FULL)


def routed(name, log, port=4001):
    lines = (f"host router[1]: [{port:5}] {line}" for line in log.splitlines(keepends=True))
    return f"srv  load: spawning server instance with name={name} on port {port}\n" + "".join(lines)


def test_a_routers_lines_keep_their_model_and_number_when_a_port_is_used_again():
    log = routed("a", FULL) + routed("b", FULL + "Segmentation fault\n")
    found = explained(log)
    assert {name: each.verdict for name, each in found.models.items()} == {"a": "pass", "b": "fail"}
    assert found.failure.evidence[0].line == log.count("\n")


def test_a_routers_log_is_split_between_whole_lines():
    log = routed("a", "") + routed("b", "", 4002) + "p: [ 4001] x\np: [ 4001] y\np: [ 4002] z\n"
    assert list(owned_runs(Log("", [log])))[2:] == [("a", b"p: [ 4001] x\np: [ 4001] y\n"), ("b", b"p: [ 4002] z\n")]


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("srv  run: instance name=my model exited with status 0", "pass"),
        ("srv  run: instance name=my model exited with status 1", "fail"),
        ("srv  run: instance name=started earlier exited with status 1", "fail"),
        ("systemd[1]: router.service: Main process exited, code=exited, status=1/FAILURE", "fail"),
        ("srv  log_server_r: done request: POST /v1/chat/completions 127.0.0.1 500", "inconclusive"),
    ],
)
def test_a_routers_own_lines_count(line, verdict):
    start = "an earlier step ended with exit code 1\nsrv  main: starting server in router mode\n"
    found = explained(start + routed("my", FULL + LOADED) + routed("my model", FULL + LOADED, 4002) + line + "\n")
    assert (found.verdict, found.models["my"].verdict) == (verdict, "pass")


def test_a_models_exit_counts_in_a_routers_rotated_log():
    assert explained("srv  run: instance name=b exited with status 1\n" + routed("a", FULL + LOADED)).verdict == "fail"
