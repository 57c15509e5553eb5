import json
from contextlib import suppress

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from harness import HarnessError, load_recipe
from harness.recipe import shipped, yaml_text
from tests.support.command import ROOT

HEAD = "source: default\nbackend: vulkan\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, **options):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(path, **options)

    return write_and_load


@pytest.fixture
def refusal(load):
    def message(text, **options):
        with pytest.raises(HarnessError) as caught:
            load(text, **options)
        assert caught.value.exit_code == 2
        return f"{caught.value.summary}\n{caught.value.hint}"

    return message


def test_source_and_backend_are_enough(load):
    recipe = load(HEAD)
    assert (recipe.name, recipe.model.path, recipe.expect.offload) == ("mine", "canary", "full")
    assert load_recipe("cpu").expect.offload == "none"


@pytest.mark.parametrize("path", [*shipped.RECIPES.glob("*.yaml"), *shipped.PINS.glob("*.yaml")], ids=lambda p: p.stem)
def test_shipped_files_load_and_fit_the_published_schema(path):
    kind = "pin" if path.parent == shipped.PINS else "recipe"
    schema = json.loads((ROOT / f"docs/schemas/{kind}.schema.json").read_text())
    jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    recipe = load_recipe("cpu", pin=path.stem) if kind == "pin" else load_recipe(path.stem)
    assert len(recipe.source.commit) == 40


def test_every_mistake_is_reported_at_once(refusal):
    message = refusal(
        "source: defualt\nbackend: vulkan\nbuild:\n  options: {GGML_CUDA: ON}\nrun:\n  tokns: 5\n  context: lots\n"
        "  context: many\nexpect:\n  offload: ful\nprompt: Hello\n"
    )
    for part in (
        "mine.yaml:1: source: no pin is named 'defualt'; did you mean 'default'?",
        "mine.yaml:4: build.options.GGML_CUDA: switches on a second backend",
        "mine.yaml:6: run.tokns: unknown key; did you mean 'tokens'?",
        "mine.yaml:7: run.context: must be a whole number",
        "mine.yaml:8: run.context: duplicate key",
        "mine.yaml:10: expect.offload: 'ful' is not valid; did you mean 'full'?",
        "mine.yaml:11: prompt: unknown key; did you mean 'run.prompt'?",
    ):
        assert part in message


@pytest.mark.parametrize("value", ["ON", "off", "yes", "No", "0123", "1e3", "1.10", "0x10", "12:30", "2026-01-01"])
def test_yaml_does_not_change_a_value(load, value):
    text = f"{HEAD}build: {{options: {{X: {value}}}}}\nrun:\n  args: [{value}]\n  env:\n    ON: {value}\n"
    recipe = load(text, overrides=[f"build.options.Y={value}"])
    assert recipe.build.options == {"X": value, "Y": value}
    assert (recipe.run.args, recipe.run.env) == ((value,), {"ON": value})


@pytest.mark.parametrize("commit", ["0123456701234567012345670123456701234567", "1" * 38 + "e1"])
def test_a_hash_of_digits_stays_a_hash(load, commit):
    assert load(f"source: {{commit: {commit}}}\nbackend: cpu").source.commit == commit
    assert load(f"source: {commit}\nbackend: cpu").source.commit == commit


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("build: {options: {GGML_CUDA: 1}}", "second backend"),
        ("build: {options: {GGML_RPC: anything}}", "second backend"),
        ("build: {options: {LLAMA_CUDA: yes}}", "second backend"),
        ("build: {options: {'GGML_CUDA:BOOL': ON}}", "not a plain name"),
        ("build: {options: {-DGGML_CUDA: ON}}", "not a plain name"),
        ("build: {options: {GGML_VULKAN: OFF}}", "own backend"),
        ("build: {options: {LLAMA_USE_PREBUILT_UI: ON}}", "download"),
        ("run: {gpu_layers: 0}", "cannot hold with run.gpu_layers 0"),
        ("run: {gpu_layers: -1}", "not a number of layers"),
        ("run: {gpu_layers: 2}\nexpect: {min_layers: 3}", "more than run.gpu_layers"),
        ("expect: {offload: none, device: H100}", "expect.device"),
        ("run: {args: [--hf_repo, a/b]}", "the one that was hashed"),
        ("run: {args: [--shard, /other.gguf]}", "the one that was hashed"),
        ("run: {args: [--grammar, 'root ::= READY']}", "could dictate the canary's answer"),
        (f"model: {{chat_template_sha256: {'a' * 64}}}\nrun: {{args: [--no-jinja]}}", "another template"),
        (
            f"model: {{tokenizer_sha256: {'a' * 64}}}\nrun: {{args: [--override-kv, tokenizer.x=1]}}",
            "another tokenizer",
        ),
        ("run: {args: -ngl 1}", "must be a list"),
        ("run: {prompt: /exit}", "starts with '/'"),
        ("run: {tokens: 2}", "canary needs 5"),
        ("model: {path: a.gguf, sha256: abc}", "64 hex digits"),
        ("format: 2", "upgrade"),
        ("run:\n\ttokens: 5", "tabs"),
    ],
)
def test_refused(refusal, lines, said):
    assert said in refusal(HEAD + lines)


def test_the_cpu_cannot_be_expected_to_offload(refusal):
    assert "cannot offload" in refusal("source: default\nbackend: cpu\nexpect: {offload: full}")


def test_a_short_hash_is_refused(refusal):
    assert "40" in refusal(HEAD, pin="f5e6915")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_people_save_it(load, encoding):
    text = "# title\r\n\r\nsource: default\r\nbackend: Vulkan\r\nrun:\r\nexpect:\r\n  offload: FULL\r\n"
    assert load(text.encode(encoding)) == load(HEAD)


def test_spaces_that_yaml_does_not_take_are_named(refusal):
    assert "tabs" in refusal(f"{HEAD}run:\n\ttokens: 4\n")
    assert "no-break spaces" in refusal(HEAD.replace(" ", "\xa0", 1))


def test_paths_are_relative_to_where_they_were_written(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    text = f"source: {{commit: {'a' * 40}, from: [clone, 'git@host:x.git']}}\nbackend: cpu\nmodel: m.gguf"
    assert load(text).model.path == str(tmp_path / "m.gguf")
    assert load(text).source.from_ == (str(tmp_path / "clone"), "git@host:x.git")
    assert load(text, model="m.gguf").model.path == str(tmp_path / "elsewhere/m.gguf")
    assert load(text, source="clone").source.from_ == (str(tmp_path / "elsewhere/clone"),)


def test_another_model_is_still_held_to_the_recipes_hash(load):
    assert load(f"{HEAD}model: {{path: a.gguf, sha256: {'A' * 64}}}", model="b.gguf").model.sha256 == "a" * 64


def test_a_mistake_in_an_override_is_laid_at_the_flag(refusal):
    assert refusal(HEAD, overrides=["run.contxt=5"]).startswith(
        "--set: run.contxt: unknown key; did you mean 'context'"
    )


def test_a_flag_has_no_comments(load):
    assert load(HEAD, overrides=["run.prompt=Name item #2"]).run.prompt == "Name item #2"


KEYS = st.sampled_from(
    [
        "source",
        "backend",
        "build",
        "options",
        "model",
        "path",
        "run",
        "args",
        "env",
        "expect",
        "offload",
        "from",
        "commit",
        "sdist",
    ]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.sampled_from(["default", "cpu", "a" * 40, "~nobody-here/x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_shape_loads_or_is_refused(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.safe_dump({"source": "default", "backend": "cpu", **data}))
    with suppress(HarnessError):
        assert load_recipe(path).backend == "cpu"


@given(st.text())
def test_any_text_comes_back_as_it_was_written(text):
    assert yaml_text.parse(yaml.safe_dump({"key": text}), "test").data == {"key": text}


@pytest.mark.parametrize("other", ["theirs.gguf", "hf:org/SmolLM2-GGUF"])
def test_someone_elses_gguf_is_held_to_the_recipes_weights(other):
    assert load_recipe("smollm2", model=other).model.original.startswith("hf:HuggingFaceTB/")
