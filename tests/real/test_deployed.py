"""llama-server by its own command line, alone and as a router."""

import shutil

import pytest

import harness as api
from harness.models.gguf_file import open_model
from tests.support import model_kinds, models
from tests.support.servers import is_gone, router, stop

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("cpu_build", "no_arithmetic")]

KEY = "a-key-of-production"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "models").mkdir()
    shutil.copy(open_model("canary").path, folder / "one.gguf")
    models.variant(folder / "two.gguf", {"general.name": "Another model"})
    return folder


def deployed(harness, line, *flags, recipe="cpu", code):
    return harness("verify", recipe, "--json", *flags, "--", "llama-server", "-t", "1", *line.split(), code=code)


def test_the_line_is_run_as_it_stands(harness, folder, tmp_path):
    line = f"-m models/two.gguf -c 4096 -np 2 --api-key {KEY} --host 0.0.0.0 --api-prefix /llm --log-file real.log"
    result = deployed(harness, line, code=0)
    record = result.json
    assert record["model"]["path"] == str(folder / "two.gguf")
    assert record["deployment"]["address"] == "http://0.0.0.0:9931/llm"
    assert record["deployment"]["left_out"] == ["--host 0.0.0.0", "--log-file real.log"]
    added = {each.split()[0] for each in record["deployment"]["added"]}
    assert added == {"--log-jsonl", "--log-colors", "-lv", "--host", "--port"}
    for argv in (record["run"]["argv"], record["server"]["argv"]):
        assert not {"--fit", "-ngl", "--device", "--ctx-size", "--temp", "--jinja"} & set(argv)
    assert not [path for path in harness.folder(result).iterdir() if KEY.encode() in path.read_bytes()]
    assert harness.audit(result) == ("sound", "pass")


def test_a_flag_that_the_build_lacks_fails(harness, folder):
    failure = deployed(harness, "-m models/one.gguf --mlock", code=1).failure
    assert (failure["class"], "--load-mode" in failure["hint"]) == ("usage", True)


def test_a_flag_that_the_line_lacks_is_not_added(harness, tmp_path):
    model_kinds.embedding(tmp_path / "embedding.gguf")
    deployed(harness, "-m embedding.gguf --embeddings", code=0)
    assert "--embeddings" in deployed(harness, "-m embedding.gguf", code=1).failure["summary"]


@pytest.mark.usefixtures("vulkan_build")
def test_a_line_that_leaves_layers_on_the_host_fails(harness, folder):
    failure = deployed(harness, "-m models/one.gguf -ngl 2", recipe="vulkan-software", code=1).failure
    assert failure["class"] == "placement"


def test_each_of_a_routers_models_is_verified(harness, folder, tmp_path):
    (log := tmp_path / "service.log").write_text("the real service's")
    (tmp_path / "more.ini").write_text(f"[three]\nmodel = models/two.gguf\nlog-file = {log}\nhf-token = hf_{KEY}2\n")
    (folder / "keys").write_text(f"# A comment\n{KEY}\n")
    line = "--models-dir models --models-preset more.ini --models-max 1 --no-models-autoload --api-key-file models/keys"
    result = deployed(harness, line, code=0)
    found = {each["name"]: each["sha256"] for each in result.json["router"]["models"]}
    one, two = (api.inspect_model(folder / name).sha256 for name in ("one.gguf", "two.gguf"))
    assert found == {"one": one, "two": two, "three": two}
    harness("audit", *(tmp_path / "logs").iterdir(), code=0)
    assert log.read_text() == "the real service's"
    assert not [path for path in tmp_path.glob("logs/*/*") if KEY.encode() in path.read_bytes()]
    assert "server.tools" in api.load_record(harness.folder(result)).not_checked
    for each in result.json["router"]["models"]:
        assert "server.parser" in [check.name for check in api.load_record(tmp_path / "logs" / each["record"]).checks]


def test_a_running_router_is_not_excused_by_its_own_arguments(harness, cpu_build, folder, tmp_path):
    (tmp_path / "other.jinja").write_text("{% for m in messages %}{{ m.content }}!{% endfor %}")
    with router(cpu_build, tmp_path / "log", "--models-dir", folder, "--chat-template-file", "other.jinja") as url:
        assert "chat template" in harness("check-server", url, "--no-placement", "--json", code=1).failure["summary"]
    (tmp_path / "router.yaml").write_text(
        "source: default\nbackend: cpu\nserver: {command: llama-server --models-dir .}"
    )
    assert harness("check-server", url, "--recipe", "router.yaml", "--json", code=1).check("server.router")


def test_measuring_a_line_leaves_the_services_address_and_log_alone(harness, folder, tmp_path):
    line = f"llama-server -m models/one.gguf -t 1 --port 1 --log-file {tmp_path}/service.log"
    load = "--set=bench={server: {callers: [1], prompt_tokens: 8, tokens: 4}, repetitions: 2}"
    harness("bench", "cpu", f"--set=server.command={line}", load, code=0)
    assert not (tmp_path / "service.log").exists()


def test_a_router_with_a_model_that_does_not_load_fails(harness, folder):
    (folder / "two.gguf").write_bytes((folder / "one.gguf").read_bytes()[:100_000])
    result = deployed(harness, "--models-dir models", code=1)
    assert [each["verdict"] for each in result.json["router"]["models"]] == ["pass", "fail"]


def test_a_router_can_be_left_running(harness, folder):
    server = deployed(harness, "--models-dir models", "--keep-serving", code=0).json["server"]
    try:
        assert not is_gone(int(server["url"].rpartition(":")[2]))
    finally:
        stop(server["pid"])


def test_each_model_of_a_running_router_has_its_own_placement(harness, vulkan_build, folder, tmp_path):
    (tmp_path / "models.ini").write_text("[*]\ndevice = Vulkan0\n[one]\nngl = 0\ndevice = none\n[two]\nngl = 99\n")
    log, full = tmp_path / "router.log", ["--expect", "full", "--set=expect.software_device=true", "--json"]
    line = ["--models-dir", folder, "--models-preset", tmp_path / "models.ini", "-t", "1", "-c", "2048"]
    with router(vulkan_build, log, *line, env={"GGML_VK_VISIBLE_DEVICES": "0"}) as url:
        checked = harness("check-server", url, "--log", log, *full, code=1).json["router"]["models"]
        named = harness("check-server", url, "--log", log, "--model", folder / "two.gguf", *full, code=0)
    assert [(each["verdict"], each["placement"]) for each in checked] == [("fail", "none"), ("pass", "full")]
    assert list(named.json["router"]["passed_over"]) == ["one"]

    explained = harness("explain", log, *full, code=1).json
    assert explained["failure"]["summary"].startswith("one: ")
    assert {name: each["offload"]["placement"] for name, each in explained["models"].items()} == {
        "one": "none",
        "two": "full",
    }
    cited = explained["models"]["two"]["offload"]["evidence"][0]
    assert cited["text"] in log.read_text().split("\n")[cited["line"] - 1]
    harness("explain", log, code=0)


def test_check_server_loads_nothing_into_a_router_that_forbids_it(harness, cpu_build, folder, tmp_path):
    with router(cpu_build, tmp_path / "router.log", "--models-dir", folder, "--no-models-autoload") as url:
        result = harness("check-server", url, "--no-placement", "--json", code=4)
    assert "is not loaded" in result.check("server.router")["detail"]


def test_serve_raises_for_a_server_that_does_not_pass():
    recipe = {"source": "default", "backend": "cpu", "expect": {"reply": "Paris"}}
    with pytest.raises(api.HarnessError, match="lacks 'Paris'"), api.serve(recipe):
        pytest.fail("a server that failed was handed out")
