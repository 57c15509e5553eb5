"""Failures that a later start or a later answer follows. Every line is written; none was captured."""

import pytest

from tests.support.logs import WRAPPINGS, explained, facts_of, load_log
from tests.support.server_logs import BANNER, CPU, GPU, LOADED, LOADING, SHUTDOWN, reloaded, request, started

SEGV = "Segmentation fault\n"
NO_MEMORY = "cudaMalloc failed: out of memory\n"
WEIGHTS = GPU.partition("llama_context")[0]
DRY_RUN = load_log([("CPU", 0), ("CUDA0", 0)])
DRAFT = "srv    load_model: loading draft model 'd.gguf'\n" + load_log([("CUDA0", 5)]).replace("m.gguf", "d.gguf")


def with_context(setting):
    return GPU.replace("llama_kv_cache", f"llama_context: {setting}\nllama_kv_cache")


def access(status, asked="POST /v1/chat/completions"):
    return f"srv  log_server_r: done request: {asked} 127.0.0.1 {status}\n"


def exception(message, code=500):
    return f'0.01.000.000 W srv    operator(): got exception: {{"error":{{"code":{code},"message":"{message}"}}}}\n'


def sent(message):
    return f"0.01.000.000 E srv    send_error: task id = 7, error: {message}\n"


@pytest.mark.parametrize(
    "log",
    [
        pytest.param(started(GPU) + SEGV + started(GPU), id="a server"),
        pytest.param(GPU + SEGV + GPU, id="a tool"),
        pytest.param(started(DRY_RUN + GPU) + SEGV + started(DRY_RUN + GPU), id="with fitting"),
        pytest.param(started(GPU + DRAFT) + SEGV + started(GPU + DRAFT), id="with a draft model"),
        pytest.param(BANNER + LOADING + WEIGHTS + SEGV + started(GPU), id="while it loads"),
        pytest.param(GPU + SEGV + WEIGHTS + "....................\n", id="the log ends in the load"),
        pytest.param(started(GPU) + SEGV + started(CPU) + SHUTDOWN + started(GPU), id="another load between"),
        pytest.param(started(GPU) + SEGV + "error: invalid argument: --x\n" + started(GPU), id="a bad start between"),
    ],
)
def test_a_crash_with_the_same_load_fails(log):
    failure = explained(log + request(), expect="full").failure
    assert (failure.class_, failure.evidence[0].text) == ("crash", SEGV.strip())
    assert "an earlier start" in failure.summary
    assert explained(log.replace(SEGV, "") + request(), expect="full").failure is None


@pytest.mark.parametrize(
    ("line", "class_"),
    [
        (NO_MEMORY, "allocation"),
        ("CUDA error: an illegal memory access was encountered\n", "device"),
        ("llama.service: Main process exited, code=exited, status=1/FAILURE\n", "crash"),
    ],
)
def test_each_way_to_die_counts(line, class_):
    assert explained(started(GPU) + line + started(GPU)).failure.class_ == class_


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(load_log([("CUDA0", 100)]) + SEGV, GPU, id="other weights"),
        pytest.param(GPU.replace("m.gguf", "other.gguf") + SEGV, GPU, id="another file"),
        pytest.param(GPU.replace("8.00", "9.00") + SEGV, GPU, id="another KV cache"),
        pytest.param(with_context("n_ubatch = 2048") + NO_MEMORY, with_context("n_ubatch = 512"), id="micro-batch"),
        pytest.param(with_context("flash_attn = auto") + SEGV, with_context("flash_attn = disabled"), id="attention"),
        pytest.param(WEIGHTS + "llama_context: n_ctx = 99999\nKilled\n", with_context("n_ctx = 512"), id="context"),
        pytest.param(WEIGHTS + NO_MEMORY + SEGV, GPU, id="a KV cache that did not fit"),
        pytest.param(NO_MEMORY, GPU, id="weights that did not fit"),
        pytest.param(GPU + DRAFT + SEGV, GPU, id="no draft model"),
        pytest.param(GPU + "clip_ctx: CLIP using CUDA0 backend\n" + SEGV, GPU, id="no projector"),
        pytest.param(GPU + "main: prompt is too long\nexit code 1\n", GPU, id="a shorter prompt"),
        pytest.param(GPU + "slurmstepd: CANCELLED DUE TO TIME LIMIT\n", GPU, id="more time"),
    ],
)
def test_a_failed_try_with_other_settings_passes_and_is_cited(first, second):
    log = BANNER + LOADING + first + started(second)
    assert explained(log, expect="full").verdict == "pass"
    (tried,) = facts_of(log).failed_tries
    assert tried.evidence[0].text in first


def test_a_clean_restart_cites_nothing():
    assert facts_of(started(GPU) + SHUTDOWN + "exited with code 143\n" + started(GPU)).failed_tries == ()
    assert facts_of("GET failed (404): no\n" + started(GPU)).failed_tries == ()


@pytest.mark.parametrize(
    "lines",
    [
        sent("Context size has been exceeded."),
        sent("Invalid input batch."),
        sent("failed to process mtmd chunk"),
        sent("failed to get embeddings"),
        sent("post_decode() failed: vector"),
        "llama_decode: failed to decode, ret = -1\n",
        "RuntimeError: llama_decode returned 1\n",
        exception("Value is not callable"),
        exception('Failed to parse input at pos 4: {\\"content\\": 1'),
        exception("Failed to parse input at pos 4: you must see"),
        access(500),
        access(503),
        '[GIN] 2026/01/02 - 03:04:05 | 500 | 1.5s | 127.0.0.1 | POST "/api/chat"\n',
        'INFO: 127.0.0.1:5000 - "POST /v1/chat/completions HTTP/1.1" 504 Gateway Timeout\n',
    ],
)
@pytest.mark.parametrize("after", ["", SHUTDOWN + started(GPU), reloaded(GPU)], ids=["serving", "restart", "reload"])
def test_a_later_answer_does_not_make_up_for_a_failed_request(lines, after):
    log = started(GPU) + lines + request() + after
    for form in (log, WRAPPINGS["Docker JSON"](log)):
        found = explained(form, expect="full")
        assert (found.verdict, f"line {started(GPU).count(chr(10)) + 1}: " in found.doubt) == ("inconclusive", True)


@pytest.mark.parametrize(
    "lines",
    [
        exception("Missing model", 400) + access(400),
        exception("[json.exception.parse_error.101] parse error") + access(500),
        exception('\\"prompt\\" is required') + access(500),
        exception("Failed to parse messages: Missing 'role' in message: " + '{\\"content\\":\\"Killed\\"}')
        + access(500),
        exception("Failed to parse tool call arguments as JSON: x") + access(500),
        exception("image input is not supported - hint: provide the mmproj") + access(500),
        exception("Jinja Exception: Roles must alternate") + access(500),
        sent("input (900 tokens) is too large to process. increase the physical batch size") + access(500),
        sent("request (900 tokens) exceeds the available context size") + access(400),
        sent("Failed to initialize samplers: failed to parse grammar") + access(400),
        "llama_decode: failed to decode, ret = 1\nsrv decode: failed to find free space in the KV cache, retrying\n",
        access(501),
        access(503, "GET /slots"),
    ],
)
def test_a_clients_bad_request_is_harmless(lines):
    log = started(GPU) + lines + request()
    assert explained(log, expect="full").verdict == "pass"
    assert explained(log + access(500) + request(), expect="full").verdict == "inconclusive"


@pytest.mark.parametrize(
    "log",
    [
        pytest.param(BANNER + LOADING + GPU + access(503), id="still loading"),
        pytest.param(GPU + access(503) + LOADED, id="an older server that loads"),
        pytest.param(started(GPU) + SHUTDOWN + access(502) + BANNER + access(503) + started(GPU), id="a restart"),
        pytest.param(started(CPU) + access(500) + SHUTDOWN + started(GPU), id="another load"),
    ],
)
def test_a_status_that_is_not_about_this_load_at_work_is_harmless(log):
    assert explained(log, expect="full").verdict == "pass"
