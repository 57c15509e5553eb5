"""`compare` from the pin to itself with a planted change, and from an older build to the pin."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from harness import load_recipe
from harness.schema.upgrade import OF_A_SERVER
from tests.records.test_audit_derives_every_check import assert_each_deleted_check_is_found, assert_each_loss_is_found
from tests.support import changed_llama, model_kinds
from tests.support.command import Harness

pytestmark = pytest.mark.long

_THINGS = ("fruits", "colors", "animals", "cities", "sports", "planets", "countries", "rivers", "tools", "birds")
SETS = {
    "lists": [(f"Write a numbered list of three {each}.", "2.") for each in _THINGS],
    "padded": [("  Well?\n", "READY")],
}


class Case(NamedTuple):
    change: str
    blocks: str
    """The name of a change that must block. Its part alone is compared."""
    flags: str = ""
    model: str = "canary"
    settings: tuple[str, ...] = ()
    with_api: bool = False
    """One of B's own server checks fails too, and only a comparison of the API goes on after that."""


def held_out(name):
    return (f"server.held_out={{path: {name}.jsonl, match: contains, tokens: 24, expected: 0.5}}",)


CASES = (
    Case("flag-renamed", "flags.--cache-reuse", "--cache-reuse 256"),
    Case("flag-retired", "flags.--keep", "--keep 8"),
    Case("variable-renamed", "flags.LLAMA_ARG_THREADS_HTTP", settings=("run.env.LLAMA_ARG_THREADS_HTTP='4'",)),
    Case("flag-disconnected", "defaults.top-k", "--top-k 20"),
    Case("port", "defaults.port"),
    Case("temperature", "defaults.temp"),
    Case("reasoning-format", "defaults.reasoning-format"),
    Case("no-jinja", "defaults.jinja", "-c 1024", "smollm2", with_api=True),
    Case("small-context", "defaults.ctx-size"),
    Case("field-lost", "api./v1/chat/completions.system_fingerprint"),
    Case("field-retyped", "api./v1/chat/completions.created"),
    Case("route-moved", "api./v1/messages"),
    Case("schema-required", "api./v1/chat/completions+json"),
    Case("line-ends", "tokens.whitespace"),
    Case("system-message", "tokens.prompt with tools", with_api=True),
    Case("messages-trimmed", "tokens.prompt line 1", settings=held_out("padded")),
    Case("q4-cache", "logits", "-c 1024", "smollm2"),
    Case("last-token-pooling", "embeddings", "--embeddings", "embedding"),
    Case("not-normalized", "embeddings", "--embeddings", "embedding"),
    Case("rerank-sigmoid", "embeddings", "--reranking", "rerank"),
    Case("stop-at-newline", "held_out.score", "-c 1024", "smollm2", held_out("lists"), with_api=True),
    Case("cache-up-front", "memory.host"),
)


@pytest.fixture(scope="session")
def changed_build(source_tree, tmp_path_factory):
    folder = tmp_path_factory.mktemp("changed")
    patch = changed_llama.write_patch(source_tree, folder / "changes.patch")
    settings = ["--set=server={}", "--set=bench={}", f"--set=source.patches=[{patch}]"]
    return Path(Harness(folder)("build", "cpu", *settings, "--json", code=0).json["build"]["bin_dir"])


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    model = load_recipe("smollm2").model
    args = ("model", f"hf:{model.hf}@{model.revision}", "--quantize", model.quantize, "--json")
    return Harness(tmp_path_factory.mktemp("smollm2"))(*args, code=0).json["path"]


@pytest.fixture
def compare(request, harness, cpu_build, changed_build, tmp_path, no_arithmetic):
    for name, rows in SETS.items():
        chats = ([{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in rows)
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))

    def run(case, parts, code, sides=(cpu_build, changed_build), recipe="cpu"):
        make = getattr(model_kinds, case.model, None)
        model = make(tmp_path / "model.gguf") if make else request.getfixturevalue(case.model)
        settings = (f"--set={each}" for each in (f"run.env.{changed_llama.VARIABLE}={case.change}", *case.settings))
        flags = ("--bin-dir", sides[0], "--bin-dir-b", sides[1], *settings, "--parts", parts, "--json")
        line = ("llama-server", "-m", model, "-t", "1", *case.flags.split())
        return harness("compare", recipe, recipe, *flags, "--", *line, code=code)

    return run


def changes(result, blocks=True):
    return {each["name"]: each for each in result.json["comparison"]["changes"] if each["blocks"] == blocks}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.change)
def test_a_planted_change_blocks_under_its_name(harness, compare, case):
    part = case.blocks.partition(".")[0]
    result = compare(case, part + ",api" * case.with_api, code=1)
    assert result.json["comparison"], result.failure
    assert case.blocks in changes(result)
    assert result.check(f"compare.{part}")["status"] == "fail"
    assert harness.audit(result) == ("sound", "fail")


@pytest.mark.parametrize("change", ["rope-base", "chat-penalty"])
def test_a_side_that_fails_by_itself_is_not_compared(compare, change):
    result = compare(Case(change, ""), "logits", code=1)
    assert result.failure["summary"].startswith("B fails: with the canary")


def test_a_slower_side(compare):
    bench = "bench={prefill: {depths: []}, decode: {tokens: 16, depths: [0]}, repetitions: 2}"
    result = compare(Case("polling", "speed", settings=(bench,)), "speed", code=1)
    assert (result.failure["class"], result.json["comparison"]["ratios"][0]["change"]) == ("performance", "slower")


def test_a_side_that_offloads_less(compare, vulkan_build, changed_build, tmp_path):
    """The change is in the common library, which is the same for every backend. B's own run finds it."""
    changed = shutil.copytree(vulkan_build, tmp_path / "changed", symlinks=True)
    shutil.copy(changed_build / "libllama-common.so", changed / "libllama-common.so")
    result = compare(Case("one-layer-less", ""), "memory", 1, (vulkan_build, changed), "vulkan-software")
    assert result.failure["class"] == "placement"
    assert result.failure["summary"].startswith("B fails: expected offload full, found partial")


@pytest.mark.parametrize(
    "case",
    [
        Case("none", "", "--cache-reuse 256 --keep 8 --top-k 20 -c 1024", "smollm2", held_out("lists")),
        Case("none", "", "--embeddings", "embedding"),
        Case("none", "", "--reranking", "rerank"),
    ],
    ids=lambda case: case.model,
)
def test_with_no_change_turned_on_nothing_blocks(harness, compare, case):
    result = compare(case, ",".join(OF_A_SERVER), code=0)
    assert result.json["comparison"]["changes"] == []
    statuses = {each["name"]: each["status"] for each in result.json["checks"]}
    own = {"compare.logits", "compare.held_out"} if case.model == "smollm2" else {"compare.embeddings"}
    assert (set(statuses.values()), own <= statuses.keys()) == ({"pass"}, True)
    assert_each_loss_is_found(harness.folder(result), ["a.side.observed.json", "b.side.observed.json"])
    assert_each_deleted_check_is_found(harness.folder(result), statuses)


def test_a_tokenizer_that_b_mends_does_not_block(harness, cpu_build, changed_build, smollm2):
    sides = ("--bin-dir", changed_build, "--bin-dir-b", cpu_build, f"--set=run.env.{changed_llama.VARIABLE}=line-ends")
    flags = ("--model", smollm2, "--set=witnesses.arithmetic=off", "--set=run.threads=1", "--parts", "tokens", "--json")
    result = harness("compare", "smollm2", "smollm2", *sides, *flags, code=0)
    assert "those of B are the original ones" in changes(result, blocks=False)["tokens.whitespace"]["summary"]


def test_from_b9222_to_the_pin(harness, conda_forge, cpu_build, canary, no_arithmetic):
    sides = ("--bin-dir", conda_forge("llama.cpp=9222=cpu*") / "bin", "--bin-dir-b", cpu_build)
    line = ("llama-server", "-m", canary, "-t", "1", "--mlock", "--no-mmap")
    result = harness("compare", "cpu", "cpu", *sides, "--parts", "flags,defaults,api", "--json", "--", *line, code=1)
    blocking = changes(result)
    assert blocking["defaults.port"]["summary"] == "the default port is 9931, and was 8080"
    assert all("--load-mode" in blocking[f"flags.{flag}"]["hint"] for flag in ("--mlock", "--no-mmap"))
    assert "api./props.webui" in blocking
    assert changes(result, blocks=False)["flags.gone"]["summary"].startswith("12 flags are gone")
    assert harness.audit(result) == ("sound", "fail")
