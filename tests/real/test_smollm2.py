"""The shipped recipe, from the hub's safetensors to a checked server."""

import sys

import pytest

from tests.support.servers import write_model_tar

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("cpu_build")]


def test_the_shipped_recipe_passes(harness):
    result = harness.verify("smollm2", code=0)
    assert result.json["server"]["held_out"]["right"] >= 17
    assert "the original's chat template" in result.check("server.template")["detail"]
    assert result.check("server.tokenizer")["status"] == "pass"


@pytest.mark.parametrize("args", ["[--chat-template, llama2]", "[--no-jinja]"])
def test_another_template_is_named(harness, args):
    failure = harness.verify("smollm2", settings=[f"run.args={args}"], code=1).failure
    assert (failure["class"], "chat template" in failure["summary"]) == ("output", True)
    assert any("named SmolLM" in line["text"] for line in failure["evidence"])


def test_a_model_tar_with_its_client(harness, tmp_path):
    write_model_tar(tmp_path)
    (tmp_path / "set.csv").write_text("question,answer\nWhat is the capital of Italy?,Rome\n")
    settings = [f"server.client=[{sys.executable}, model_client.py]", "server.held_out.path=set.csv"]
    result = harness.verify("smollm2", "--model", "model.tar", settings=settings, code=0)
    assert [step["step"] for step in result.json["model"]["lineage"]] == ["unpack", "convert", "quantize"]
    assert (result.check("server.client")["status"], result.json["server"]["held_out"]["right"]) == ("pass", 1)
