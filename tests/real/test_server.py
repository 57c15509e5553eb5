"""The server checks, against the real llama-server with the canary."""

import json
import re
import shutil
import socket
import sys

import openai
import pytest

from harness.models.canary import TEMPLATE
from harness.system import files
from tests.support import models
from tests.support.command import address_space
from tests.support.servers import CLIENT, free_port, is_gone, llama_server, stop, write_adapter

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("cpu_build", "no_arithmetic")]

CHECKS = ["health", "identity", "placement", "libraries", "template", "chat"]
CHECKS += ["streaming", "json_schema", "prompt_cache", "cancelling"]


def statuses(result):
    return {c["name"].removeprefix("server."): c["status"] for c in result.json["checks"] if "server." in c["name"]}


def port_of(result):
    return int(result.json["server"]["url"].rpartition(":")[2])


def held_out(tmp_path, answers, *more):
    (tmp_path / "set.csv").write_text("".join(["question,answer\n", *(f"Well?,{each}\n" for each in answers)]))
    return ["server.held_out.path=set.csv", "server.held_out.expected=90%", *more]


def script(tmp_path, key, text):
    (tmp_path / "script.py").write_text(text)
    return f"{key}=[{sys.executable}, script.py]"


def test_a_right_server_passes_and_is_stopped(harness, tmp_path):
    result = harness.verify(settings=held_out(tmp_path, ["ready"] * 3, "server.args=[--metrics]"), code=0)
    assert statuses(result) == dict.fromkeys([*CHECKS, "score"], "pass") | {"tools": "unavailable"}
    assert "/metrics counted them" in result.check("server.chat")["detail"]
    answers = (harness.folder(result) / "answers.jsonl").read_text().splitlines()
    assert [json.loads(line)["reply"] for line in answers] == ["READY"] * 3
    assert is_gone(port_of(result))


def test_a_server_on_lavapipe_is_judged_by_its_own_log(harness, vulkan_build):
    assert harness.verify("vulkan-software", settings=["server={}"], code=0).json["server"]["offload"]["devices"]
    result = harness.verify("vulkan-software", settings=["server.args=[-dev, none]"], code=1)
    assert (result.json["offload"]["placement"], result.json["server"]["offload"]["placement"]) == ("full", "none")
    assert (result.failure["class"], result.failure["stage"]) == ("placement", "server")


def test_the_openai_client_talks_to_a_kept_server(harness):
    key = "key-of-the-kept-server"
    result = harness.verify("--keep-serving", settings=["server.api_key_env=MY_WORD"], env={"MY_WORD": key}, code=0)
    server = result.json["server"]
    try:
        client = openai.OpenAI(base_url=f"{server['url']}/v1", api_key=key)
        answer = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Well?"}])
        assert answer.choices[0].message.content == "READY"
        assert f"{server['url']}/v1" in result.stderr
        check = ["check-server", server["url"], "--model", "canary", "--no-placement", "--json"]
        assert "API key" in harness(*check, code=1).failure["summary"]
        harness(*check, "--api-key", key, code=0)
        log = re.search("log goes on in (.+)", result.stderr)[1]
        harness("check-server", server["url"], "--model", "canary", "--log", log, "--api-key", key, code=0)
    finally:
        stop(server["pid"])
    assert not any(key in path.read_text() for path in harness.cwd.glob("logs/**/*.*"))


def test_a_server_that_fails_is_not_kept(harness, tmp_path):
    result = harness.verify("--keep-serving", settings=held_out(tmp_path, ["no"] * 5), code=1)
    assert (result.failure["class"], result.json["server"]["pid"]) == ("output", None)
    assert is_gone(port_of(result))


@pytest.mark.parametrize("section", ["run", "server"])
def test_another_template_fails_with_a_diff(harness, section):
    result = harness.verify(settings=["server={}", f"{section}.args=[--chat-template, llama2]"], code=1)
    assert result.failure["class"] == "output"
    assert "chat template" in result.failure["summary"]
    assert "-<|table0|>" in (harness.folder(result) / "template.diff").read_text()


def test_a_gguf_without_a_template_is_reported(harness, cpu_build, tmp_path):
    model = models.variant(tmp_path / "bare.gguf", {"tokenizer.chat_template": ""})
    with llama_server(cpu_build, model, tmp_path / "server.log") as url:
        result = harness("check-server", url, "--model", model, "--no-placement", "--set=model.workload=chat", "--json")
    assert result.code != 0
    assert "no chat template" in result.check("server.template")["detail"]


@pytest.mark.parametrize(
    "start",
    [
        "{{ bos_token }}",
        "{{ strftime_now('%d %B %Y') }}",
        "{{ date_string | default('26 Jul 2024') }}",
        "{% if enable_thinking is defined and not enable_thinking %}quick{% endif %}",
    ],
)
def test_bos_dates_and_thinking_do_not_fail_a_right_server(harness, tmp_path, start):
    model = models.variant(tmp_path / "m.gguf", {"tokenizer.chat_template": start + TEMPLATE})
    assert statuses(harness.verify("--model", model, settings=["server={}"], code=0))["template"] == "pass"


def test_a_port_in_use(harness):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        failure = harness.verify(settings=[f"server.port={taken.getsockname()[1]}"], code=1).failure
    assert (failure["class"], "server.port" in failure["hint"]) == ("runtime-environment", True)


def test_a_context_too_large(harness):
    with address_space(16 << 30):
        result = harness.verify(settings=["server.args=[-c, 5000000, -np, 1]"], code=1)
    assert (result.failure["class"], result.failure["stage"]) == ("allocation", "server")
    assert "context" in result.failure["hint"]
    assert {"run.log", "server.log"} <= set(result.json["files"])


KILLER = """\
import json, sys, psutil
if json.load(sys.stdin)["line"] == 3:
    for child in psutil.Process().parent().children():
        if child.name() == "llama-server":
            child.kill()
"""


def test_a_server_killed_half_way_through_the_set(harness, tmp_path):
    settings = held_out(tmp_path, ["READY"] * 5, script(tmp_path, "server.held_out.command", KILLER))
    result = harness.verify(settings=settings, code=1)
    score = result.json["server"]["held_out"]
    assert (result.failure["class"], score["right"], score["total"]) == ("crash", 2, 5)
    assert "answers.jsonl" in result.json["files"]


def test_a_request_that_fails_counts_as_wrong(harness, tmp_path):
    settings = held_out(tmp_path, ["READY"] * 19)
    with (tmp_path / "set.csv").open("a") as file:
        print("long " * 3000, "READY", sep=",", file=file)
    score = harness.verify(settings=settings, code=0).json["server"]["held_out"]
    assert (score["right"], score["answered"], score["total"]) == (19, 19, 20)


def test_the_set_goes_through_the_client(harness, tmp_path):
    result = harness.verify(settings=held_out(tmp_path, ["READY"], script(tmp_path, "server.client", CLIENT)), code=0)
    assert (statuses(result)["client"], port_of(result)) == ("pass", 8000)
    assert str(tmp_path / "script.py") in result.json["server"]["client"]["files"]


def test_a_client_that_does_not_ask_this_server_fails(harness, tmp_path):
    settings = [script(tmp_path, "server.client", "print('READY')"), f"server.port={free_port()}"]
    assert "generated nothing" in harness.verify(settings=settings, code=1).failure["summary"]


FORGIVING = """\
import json, os, sys, httpx
body = {"messages": json.loads(sys.argv[2]), "max_tokens": 8}
answer = httpx.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body, trust_env=False).json()
print(answer.get("error") or answer["choices"][0]["message"]["content"])
"""


def test_a_refusal_that_the_client_prints_is_no_reply(harness, cpu_build, canary, tmp_path):
    settings = held_out(tmp_path, [], script(tmp_path, "server.client", FORGIVING))
    short, long = "Well?,READY\n", f"{'long ' * 3000},READY\n"
    own = [*settings, f"server.port={free_port()}"]
    (tmp_path / "set.csv").write_text(f"question,answer\n{short}{long * 4}")
    result = harness.verify(settings=own, code=4)
    assert (statuses(result)["client"], result.json["server"]["held_out"]["answered"]) == ("pass", 1)
    assert result.check("server.score")["detail"].startswith("4 of 5 rows failed on the client's side. Line 3")
    (tmp_path / "set.csv").write_text(f"question,answer\n{long}")
    assert statuses(harness.verify(settings=own, code=1))["client"] == "fail"
    with llama_server(cpu_build, canary, tmp_path / "server.log") as url:
        result = harness("check-server", url, "--no-placement", "--json", *(f"--set={each}" for each in settings))
    assert statuses(result)["client"] == "inconclusive"


def test_check_server(harness, cpu_build, canary, tmp_path):
    log = tmp_path / "server.log"
    tuned = models.with_zeroed(canary, tmp_path / canary.name, "blk.0.ffn_down.weight")
    with llama_server(cpu_build, canary, log) as url:

        def check(*args, code):
            return harness("check-server", f"{url}/v1", *args, "--json", code=code)

        passing = check("--model", canary, "--log", log, code=0)
        assert (passing.json["offload"]["placement"], harness.audit(passing)) == ("none", ("sound", "pass"))
        assert check("--model", canary, code=4).json["offload"]["placement"] == "unknown"
        assert check("--log", log, "--expect", "full", code=1).failure["class"] == "placement"
        assert check("--model", tuned, "--log", log, code=1).failure["class"] == "model-file"
        assert "not commit" in check("--pin", "2025-08", "--log", log, code=1).failure["summary"]
        (tmp_path / "other.log").write_text(log.read_text().replace(str(canary), "/models/other.gguf"))
        assert "not this server's log" in check("--log", "other.log", code=4).check("server.placement")["detail"]
        assert "lacks 'Banana'" in check("--model=canary", "--set=expect.reply=Banana", code=1).failure["summary"]
    assert check(code=1).failure["class"] == "runtime-environment"


def test_the_log_of_another_server_proves_nothing(harness, cpu_build, canary, tmp_path):
    log, other = tmp_path / "server.log", tmp_path / "other.log"
    shutdown = "0.09.118.560 I srv    operator(): operator(): cleaning up before exit...\n"
    with llama_server(cpu_build, canary, log) as url:

        def detail(text):
            other.write_text(text)
            result = harness("check-server", url, "--log", other, "--json", code=4)
            assert (result.json["offload"]["placement"], harness.audit(result)[0]) == ("unknown", "sound")
            return result.check("server.placement")["detail"]

        assert "may be a copy" in detail(log.read_text())
        assert "shows port 1," in detail(log.read_text().replace(url, "http://127.0.0.1:1"))
        assert "shows a shutdown" in detail(log.read_text() + shutdown)


@pytest.mark.parametrize("how", ["moved", "relinked", "removed"])
def test_a_model_that_was_replaced_under_the_server(harness, cpu_build, canary, tmp_path, how):
    model, new = tmp_path / "model.gguf", tmp_path / "new" / "model.gguf"
    new.parent.mkdir()
    models.with_zeroed(canary, new, "blk.0.ffn_down.weight")
    model.symlink_to(canary) if how == "relinked" else shutil.copy(canary, model)
    with llama_server(cpu_build, model, tmp_path / "server.log") as url:
        model.unlink()
        if how != "removed":
            model.symlink_to(new) if how == "relinked" else new.rename(model)
        given = new if how == "removed" else model
        result = harness("check-server", url, "--model", given, "--no-placement", "--json", code=4)
    assert "changed since the server started" in result.check("server.identity")["detail"]


def test_an_adapter_must_be_named_and_is_hashed(harness, cpu_build, canary, tmp_path):
    adapter = write_adapter(tmp_path / "lora.gguf")
    named, hashes = f"server.args=[--lora, {adapter}]", {str(adapter): files.sha256(adapter)}
    check = ["check-server", "--no-placement", "--json"]
    with llama_server(cpu_build, canary, tmp_path / "server.log", "--lora", adapter.name) as url:
        assert "does not name" in harness(*check, url, code=1).failure["summary"]
        assert harness(*check, url, "--set", named, code=0).json["server"]["adapters"] == hashes
    with llama_server(cpu_build, canary, tmp_path / "server.log") as url:
        assert "has not loaded" in harness(*check, url, "--set", named, code=1).failure["summary"]
    assert harness.verify(settings=[named], code=0).json["server"]["adapters"] == hashes
