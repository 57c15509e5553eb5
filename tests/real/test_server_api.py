"""The checks of the API that applications use: a real llama-server passes, and each fault in front of it fails."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from harness import load_recipe
from harness.features.server.api.replies import use_a_tool
from harness.models.canary import TEMPLATE, TOKENS
from harness.models.canary_circuit import WIDTH
from harness.programs.endpoint import connect
from tests.support import model_kinds, models
from tests.support.faulty_proxy import Refusal, proxy
from tests.support.servers import llama_server

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("no_arithmetic")]

WITH_TOOLS = (
    "{# <think> #}{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}{{ message['content'] or '' }}{% for call in message['tool_calls'] or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}{{ '\\n' }}{% endfor %}" + TEMPLATE[TEMPLATE.index("{% if add_gen") :]
)
OF_A_CHAT = ("streaming", "json_schema", "tools", "prompt_cache", "cancelling")


@pytest.fixture(scope="module")
def served(cpu_build, tmp_path_factory):
    """The canary with a template that has tools. It rambles before a forced call."""
    folder = tmp_path_factory.mktemp("served")
    model = models.variant(folder / "tools.gguf", {"tokenizer.chat_template": WITH_TOOLS})
    with llama_server(cpu_build, model, folder / "server.log", "-t", "1") as url:
        yield url, model


@pytest.fixture
def serve(cpu_build, canary, tmp_path):
    return lambda *args, model=canary: llama_server(cpu_build, model, tmp_path / "server.log", "-t", "1", *args)


def check(harness, url, *args, code):
    return harness("check-server", url, "--no-placement", "--no-identity", "--json", *args, code=code)


def status(result, name):
    return result.check(f"server.{name}")["status"]


def messages_of(data):
    choices = data.get("choices", ()) if isinstance(data, dict) else ()
    return [(each, each.get("message") or each.get("delta") or {}) for each in choices]


def in_replies(change, stream=None):
    def answer(body, data):
        for choice, message in messages_of(data) if stream in (None, body.get("stream")) else ():
            change(choice, message)

    return {"answer": answer}


def in_requests(change):
    return {"request": lambda path, body: change(body) if "completions" in path else None}


def refuse_tools(body):
    if body.get("tools"):
        raise Refusal


def refuse_results(body):
    if any(each["role"] == "tool" for each in body.get("messages", ())):
        raise Refusal


def call_as_text(choice, message):
    if calls := message.pop("tool_calls", None):
        message["content"], choice["finish_reason"] = json.dumps(calls), "stop"


def other_arguments(choice, message):
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = '{"number": "417"}'


def rewrite(old, new):
    return lambda _, message: message.update(content=(message.get("content") or "").replace(old, new))


def other_ending(choice, message):
    choice["finish_reason"] = choice.get("finish_reason") and "content_filter"


FAULTS = {
    "a lost chunk": ("streaming", "the stream's text", in_replies(rewrite("A", ""), stream=True)),
    "another ending": ("streaming", "finish_reason", in_replies(other_ending, stream=True)),
    "no usage": ("streaming", "no usage", in_requests(lambda body: body.pop("stream_options", None))),
    "reasoning as text": ("streaming", "reasoning in", in_replies(rewrite("R", "<think>Hm</think>R"))),
    "schema dropped": ("json_schema", "does not fit", in_requests(lambda body: body.pop("response_format", None))),
    "tools refused": ("tools", "HTTP 500", in_requests(refuse_tools)),
    "tools dropped": ("tools", "do not reach", in_requests(lambda body: body.pop("tools", None))),
    "choice dropped": ("tools", "no `tool_calls`", in_requests(lambda body: body.pop("tool_choice", None))),
    "call as text": ("tools", "plain reply to a forced call has no", in_replies(call_as_text, stream=False)),
    "call not streamed": ("tools", "streamed", in_replies(lambda _, each: each.pop("tool_calls", 0), stream=True)),
    "other arguments": ("tools", "does not fit", in_replies(other_arguments, stream=False)),
    "result refused": ("tools", "HTTP 500", in_requests(refuse_results)),
    "cache off": ("prompt_cache", "reused 0", in_requests(lambda body: body.update(cache_prompt=False))),
    "client kept": ("cancelling", "goes on to generate", {"stays": True}),
}


def test_a_healthy_server_passes_behind_a_proxy(harness, served):
    url, model = served
    with proxy(url) as front:
        result = check(harness, front, "--model", model, "--deep", "--set=expect.tools=true", code=0)
    assert {status(result, name) for name in (*OF_A_CHAT, "callers", "cache")} == {"pass"}
    assert harness.audit(result) == ("sound", "pass")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_its_check(harness, served, fault):
    (url, model), (name, words, planted) = served, FAULTS[fault]
    with proxy(url, **planted) as front:
        result = check(harness, front, "--model", model, code=1)
    assert (status(result, name), words in result.failure["summary"]) == ("fail", True), result.failure


def test_a_slot_that_is_never_freed(harness, served):
    def keep_busy(body, data):
        for slot in data if isinstance(data, list) else ():
            slot["is_processing"] = True

    with proxy(served[0], answer=keep_busy) as front:
        result = check(harness, front, "--model", served[1], "--set=run.timeout=5", code=1)
    assert "stays busy" in result.check("server.cancelling")["detail"]


def test_a_template_without_tools_is_named_and_fails_only_if_they_are_expected(harness, serve):
    with serve("-np", "1", "-c", "256", "--no-slots", "-n", "2", "--temp", "2") as url:
        result = check(harness, url, code=0)
        assert "has no tools" in result.check("server.tools")["detail"]
        assert [status(result, name) for name in OF_A_CHAT] == ["pass", "pass", "unavailable", "pass", "unavailable"]
        assert status(check(harness, url, "--set=expect.tools=true", code=1), "tools") == "fail"


def test_tools_that_do_not_fit_the_context_show_nothing(harness, serve, served):
    with serve("-np", "1", "-c", "256", model=served[1]) as url:
        assert "context is too small" in check(harness, url, code=0).check("server.tools")["detail"]
        assert status(check(harness, url, "--set=expect.tools=true", code=4), "tools") == "inconclusive"


def test_a_cache_that_is_off_never_passes(harness, serve):
    with serve("--no-cache-prompt") as url:
        assert status(check(harness, url, code=1), "prompt_cache") == "fail"
        named = check(harness, url, "--set=server.args=[--no-cache-prompt]", code=0)
    assert status(named, "prompt_cache") == "unavailable"


def test_a_chat_model_need_not_be_named(harness, serve, tmp_path):
    model = models.variant(tmp_path / "other.gguf", {"general.name": "other"})
    with serve("--logit-bias", f"{TOKENS.index('<0x52>')}-inf", model=model) as url:
        assert "READY" not in check(harness, url, code=0).check("server.chat")["detail"]


def test_a_draft_is_used_and_its_acceptance_recorded(harness, serve, canary, tmp_path):
    floor = "--set=expect.min_acceptance=0.5"
    with serve("-md", canary, "--spec-type", "draft-simple") as url:
        result = check(harness, url, floor, code=0)
    assert (result.json["server"]["acceptance"] >= 0.5, harness.audit(result)) == (True, ("sound", "pass"))
    stranger = model_kinds.random_llama(tmp_path / "stranger.gguf")
    with serve("-md", stranger, "--spec-type", "draft-simple", "--spec-draft-p-min", "0") as url:
        assert check(harness, url, code=0).json["server"]["acceptance"] < 0.5
        assert "min_acceptance is 50%" in check(harness, url, floor, code=1).failure["summary"]


def test_a_draft_that_is_loaded_and_not_used_fails(harness, serve, canary):
    with serve("-md", canary) as url:
        assert "drafted no tokens" in check(harness, url, code=1).failure["summary"]
    with serve("--spec-type", "ngram-simple") as url:
        assert status(check(harness, url, code=0), "draft") in ("pass", "unavailable")


@pytest.mark.parametrize(("pooling", "code"), [("mean", 0), ("cls", 1), ("none", 1)])
def test_a_pooling_is_held_against_the_ggufs(harness, serve, tmp_path, pooling, code):
    with serve("--embeddings", "--pooling", pooling, model=model_kinds.embedding(tmp_path / "e.gguf")) as url:
        detail = check(harness, url, code=code).check("server.embedding")["detail"]
    assert (f"pooling is {pooling}" if code else "agree with /embeddings") in detail


@pytest.mark.parametrize(("change", "words"), [(list.reverse, "differ from"), (list.pop, "dimensions")])
def test_other_vectors_at_openais_endpoint_fail(harness, serve, tmp_path, change, words):
    def answer(body, data):
        for each in data["data"] if isinstance(body.get("input"), list) else ():
            change(each["embedding"])

    model = model_kinds.embedding(tmp_path / "e.gguf")
    with serve("--embeddings", model=model) as url, proxy(url, answer=answer) as front:
        assert words in check(harness, front, "--model", model, code=1).failure["summary"]


@pytest.mark.usefixtures("cpu_build")
def test_embeddings_are_held_against_the_verified_run(harness, tmp_path):
    model = model_kinds.embedding(tmp_path / "e.gguf")
    result = harness.verify("--model", model, settings=["server={}", "run.threads=1"], code=0)
    assert "the verified run" in result.check("server.embedding")["detail"]
    other = "server.args=[--override-kv, 'bert.pooling_type=int:2']"
    failure = harness.verify("--model", model, settings=[other, "run.threads=1"], code=1).failure
    assert "differ from those of the verified run" in failure["summary"]


def test_held_out_rows_keep_their_request_fields(harness, served):
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": [42]}}}
    rows = [
        {"question": "Well.", "answer": "42", "response_format": form},
        {"question": "Well.", "answer": "REA", "max_tokens": 3},
        {"question": "Well.", "answer": "RE", "stop": ["A"]},
    ]
    (harness.cwd / "set.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in rows))
    result = check(harness, served[0], "--set=server.held_out={path: set.jsonl, expected: 1}", code=0)
    assert result.json["server"]["held_out"]["right"] == 3


def recurrent(path):
    """A Mamba that computes nothing. It can reuse a prompt only from a checkpoint."""
    inner, state, rank, kernel = 2 * WIDTH, 16, 32, 4
    block = {"attn_norm.weight": (WIDTH,), "ssm_in.weight": (2 * inner, WIDTH), "ssm_out.weight": (WIDTH, inner)}
    block |= {"ssm_conv1d.weight": (inner, kernel), "ssm_x.weight": (rank + 2 * state, inner), "ssm_a": (inner, state)}
    block |= {"ssm_dt.weight": (inner, rank)} | dict.fromkeys(("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d"), (inner,))
    shapes = {"token_embd.weight": (len(TOKENS), WIDTH), "output_norm.weight": (WIDTH,)}
    shapes |= {f"blk.0.{name}": shape for name, shape in block.items()}
    sizes = {"inner_size": inner, "state_size": state, "time_step_rank": rank, "conv_kernel": kernel}
    metadata = {f"mamba.ssm.{key}": value for key, value in sizes.items()}
    metadata |= {"general.name": "recurrent", "mamba.block_count": 1}
    return models.variant(path, metadata, {name: np.full(shape, -0.01) for name, shape in shapes.items()}, "mamba")


def test_a_recurrent_model_that_never_stops_needs_its_checkpoints(harness, serve, tmp_path):
    model, one_letter = recurrent(tmp_path / "mamba.gguf"), ("--logit-bias", f"{TOKENS.index('<0x61>')}+9")
    with serve(*one_letter, model=model) as url:
        assert status(check(harness, url, code=0), "prompt_cache") == "pass"
    with serve(*one_letter, "--ctx-checkpoints", "0", model=model) as url:
        assert status(check(harness, url, code=1), "prompt_cache") == "fail"


def test_a_server_without_jinja_has_no_tools(harness, serve):
    with (
        serve("--no-jinja", "--chat-template", "chatml") as url,
        connect(url, None, 60, harness.cwd / "log") as endpoint,
    ):
        session = SimpleNamespace(endpoint=endpoint, recipe=load_recipe("cpu"))
        assert use_a_tool(session).prompt_tokens is None
