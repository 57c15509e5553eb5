"""The recipe's rules hold for the system's config file, and for a recipe that is built in Python."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import load_recipe
from harness.errors import UsageError
from harness.recipe import shipped, system_config
from harness.recipe.inputs import input_files
from harness.recipe.rules import check_recipe
from harness.recipe.system_config import Setting, applied_settings, check_system_config
from harness.schema.recipe import Pin, Recipe


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(system_config, "SYSTEM_CONFIG", tmp_path / "config.ini")
    return tmp_path / "config.ini"


@pytest.mark.parametrize("model", ["canary", "own.gguf"])
@pytest.mark.parametrize(
    "line",
    [
        *('grammar = root ::= "READY"', "j={}", "l = 5+100", "LLAMA_ARG_CHAT_TEMPLATE = READY", "sys = Say READY"),
        *("lora = /a.gguf", "m = /b.gguf", "LLAMA_ARG_SHARD = /c.gguf", "log-disable = 1", "a-later-flag = 1"),
        *("  grammar = x", "no equals sign", "[unclosed"),
    ],
)
def test_a_refusal_names_the_line(config, model, line):
    config.write_bytes(f"; comment\r[other]\r\n[*]\n{line}\n".encode())
    with pytest.raises(UsageError, match=r"config\.ini:4: "):
        check_system_config(load_recipe(model=model))


def test_a_refusal_gives_the_recipes_reason(config):
    config.write_text("port = 1\n")
    with pytest.raises(UsageError, match=r"use server\.host and server\.port"):
        check_system_config(load_recipe())


def test_a_harmless_file_is_returned_without_secrets(config):
    text = f"version = 1\rLLAMA_ARG_THREADS=2\rapi-key = planted-key\rssl-cert-file = {config} ; x\r[m]\rgrammar = x\r"
    config.write_bytes(f"{text}; hf-token = planted\n".encode())
    found = check_system_config(load_recipe())
    assert found.text == text.replace("planted-key", "[hidden]") + "; hf-token = [hidden]\n"
    assert (found.files, found.secrets.values) == ((config,), ("planted-key",))


def test_no_file_and_a_folder(config):
    assert check_system_config(load_recipe()) is None
    config.mkdir()
    with pytest.raises(UsageError, match="not a regular file"):
        check_system_config(load_recipe())


BLANK = st.text(" \t", max_size=2)
COMMENT = st.just("") | st.from_regex(r"[;#][^\r\n]{0,9}", fullmatch=True)
HEADERS = st.sampled_from(["*", "default", "other", "Default", "a;b"])
KEYS = st.sampled_from(["version", "grammar", "LLAMA_ARG_MODEL", "top-k", "a.b"])
VALUES = st.text(st.characters(exclude_characters="\r\n;#"), max_size=9).map(lambda text: text.strip(" \t"))


@given(
    st.lists(st.tuples(st.none() | HEADERS | st.tuples(KEYS, VALUES), BLANK, COMMENT)),
    st.sampled_from(["\r", "\n", "\r\n"]),
)
def test_the_parser_finds_what_was_written(lines, newline):
    text, expected, section = "", [], "default"
    for number, (entry, blank, comment) in enumerate(lines, 1):
        if isinstance(entry, str):
            text, section = f"{text}[{entry}]", entry
        elif entry:
            text += f"{entry[0]}{blank}={blank}{entry[1]}"
            expected += [Setting(number, *entry)] * (section in ("*", "default") and entry[0] != "version")
        text += blank + comment + newline
    assert list(applied_settings(text)) == expected


@pytest.mark.parametrize("name", shipped.by_name(shipped.RECIPES))
def test_a_loaded_recipe_passes(name):
    check_recipe(load_recipe(name, overrides=["server={}", "bench.sweep.threads=[1, 2]"], deep=True))


def test_a_recipe_from_the_constructor_passes():
    check_recipe(Recipe(source=Pin(commit="a" * 40), backend="cpu"))


@pytest.mark.parametrize(
    ("section", "update", "complaint"),
    [
        ("run", {"args": ["--grammar", "x"]}, "could dictate"),
        ("run", {"args": ("-m", "x")}, "not allowed"),
        ("run", {"args": "--grammar"}, "run.args"),
        ("run", {"tokens": 0}, "run.tokens"),
        ("run", {"tokens": "16"}, "validated form"),
        ("run", {"tokenz": 16}, "unknown key"),
        ("run", {"env": {"HF_TOKEN": "[hidden]"}}, "in place of a secret"),
        ("source", {"commit": "master"}, "full commit hash"),
        (None, {"source": "default"}, "source"),
        (None, {"backend": "CPU"}, "validated form"),
        (None, {"expect": {"offload": "full"}}, "cannot offload"),
    ],
)
def test_a_changed_recipe_is_refused(section, update, complaint):
    recipe = load_recipe()
    changed = {section: getattr(recipe, section).model_copy(update=update)} if section else update
    with pytest.raises(UsageError, match=complaint):
        check_recipe(recipe.model_copy(update=changed))


def test_a_constructed_recipe_without_a_source():
    with pytest.raises(UsageError, match="source: is required"):
        check_recipe(Recipe.model_construct(backend="cpu"))


def test_relative_weights_of_a_recipe_built_in_python_are_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    for name in ("tokenizer.json", "client.py"):
        (tmp_path / "weights" / name).touch()
    parts = {"model": {"path": "m.gguf", "original": "weights"}, "server": {"client": ["python3", "client.py"]}}
    recipe = Recipe.model_validate({"source": {"commit": "a" * 40}, "backend": "cpu", **parts})
    assert [each.paths[0].name for each in input_files(recipe)] == ["tokenizer.json", "client.py"]


@pytest.mark.parametrize(
    "override", ["run.env.LLAMA_ARG_HF_REPO=org/other", "bench={server: {}, sweep: {env.LLAMA_ARG_MODEL_URL: [a]}}"]
)
def test_a_variable_cannot_stand_in_for_a_refused_flag(override):
    with pytest.raises(UsageError, match="the one that was hashed"):
        load_recipe(overrides=[override])
