"""llama-server's command line, as people paste it."""

import json
import shlex
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import HarnessError, load_recipe
from harness.parsers.command_line import as_started, read_text
from harness.records.fingerprint import fingerprint_of
from harness.records.settings import Settings, differing_keys

WORDS = ["llama-server", "-m", "model.gguf", "-c", "8192", "--chat-template-kwargs", '{"a": "$b"}', "--port", "80"]
UNIT = """\
[Service]
Environment="CONTEXT=8192" LLAMA_ARG_MODEL=model.gguf
ExecStart=
ExecStart=llama-server \\
# a comment between its lines
    -c ${CONTEXT} \\
    --chat-template-kwargs '{"a": "$b"}' --port 80
Restart=always
"""


def load(command, **more):
    return load_recipe({"source": "default", "backend": "cuda", "server": {"command": command}}, **more)


@pytest.mark.parametrize(
    "text",
    [
        shlex.join(WORDS),
        shlex.join(WORDS).replace(" --", " \\\n  --") + "\n",
        shlex.join(WORDS).replace(" --", " \\ \r\n  --"),
        shlex.join(WORDS).replace(" --", " \\ --"),
        f"nohup {shlex.join(WORDS)} > server.log 2>&1 &",
        shlex.join(WORDS).replace("llama-server", "llama serve"),
        f"ExecStart={shlex.join(WORDS)}",
        f"{shlex.join(WORDS)}  # it's the main model",
        UNIT,
    ],
)
def test_every_way_to_write_a_line_gives_the_same_recipe(text, tmp_path):
    recipe, plain = load(text), load(WORDS)
    assert (recipe.server, recipe.model) == (plain.server, plain.model)
    assert recipe.model.path == str(tmp_path / "model.gguf")
    assert recipe.server.command == ("llama-server", *WORDS[3:])


def test_a_lines_variables_and_folder_apply():
    recipe = load("WorkingDirectory=/srv\nExecStart=env CUDA_VISIBLE_DEVICES=1 llama-server -m m.gguf --lora a,b")
    assert (recipe.model.path, recipe.run.env) == ("/srv/m.gguf", {"CUDA_VISIBLE_DEVICES": "1"})
    assert recipe.server.command[1:] == ("--lora", "/srv/a,/srv/b")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("docker run image -m m.gguf", "must start with llama-server"),
        ("llama-server -m $NOT_SET_ANYWHERE", "$NOT_SET_ANYWHERE, which is not set"),
        ("llama-server -m 'm.gguf", "No closing quotation"),
        ("llama-server -hf org/name:Q4_K_M", "--model"),
        ("llama-server --port 8080", "names no model"),
        ("llama-server -m m.gguf --port 80x", "not the number of a port"),
        ("llama-server -m m.gguf -hfd org/draft", "-hfd downloads"),
        ("EnvironmentFile=absent\nExecStart=llama-server", "EnvironmentFile absent"),
    ],
)
def test_a_line_that_cannot_be_checked_is_refused_with_its_cause(text, said):
    with pytest.raises(HarnessError) as caught:
        load(text)
    assert said in caught.value.summary


def test_an_environment_file_gives_only_what_concerns_llama_cpp(tmp_path):
    (tmp_path / "env").write_text('# A comment\r\nM="m.gguf"\nDATABASE=x\nLLAMA_ARG_MMPROJ=p.gguf\n')
    recipe = load("EnvironmentFile=-absent\nEnvironmentFile=env\nExecStart=llama-server -m ${M} -a a$$b")
    assert (recipe.run.env, recipe.server.command[-1]) == ({"LLAMA_ARG_MMPROJ": str(tmp_path / "p.gguf")}, "a$b")
    assert recipe.model.path == str(tmp_path / "m.gguf")


def test_the_model_flag_replaces_the_lines_model():
    recipe = load_recipe("cpu", model="/other.gguf", overrides=[f"server.command={json.dumps(WORDS)}"])
    assert recipe.model.path == "/other.gguf"


def test_the_lines_settings_reach_every_step():
    started = as_started(load("llama-server -m /m.gguf -ngl -1 --api-key K --log-prefix -sm row --port 80"))
    assert started.run.args == ("-ngl", "-1", "-sm", "row")
    assert as_started(started) == started


def test_a_run_of_a_line_does_not_count_for_a_cell_without_it():
    plain, deployed = (
        Settings.of_recipe(each) for each in (load_recipe("cuda"), load("llama-server -ngl 3", model="canary"))
    )
    assert list(differing_keys(deployed, plain, is_pass=True)) == ["server.command"]


@pytest.mark.parametrize("flag", ["--models-dir .", "--models-preset models.ini"])
def test_a_routers_models_are_in_the_fingerprint(flag, tmp_path):
    (tmp_path / "models.ini").write_text("[one]\nmodel = one.gguf ; relative\n")
    found = []
    for content in ("old", "new"):
        (tmp_path / "one.gguf").write_text(content)
        found.append(fingerprint_of(load(f"llama-server {flag}")))
    assert found[0] != found[1]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text('ab -="$\\{}#é', min_size=1).filter(lambda word: "\\ " not in word), max_size=6))
def test_quoted_words_are_read_back(words):
    assert read_text(shlex.join(["llama-server", *words]), {}, str).words == ("llama-server", *words)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["ExecStart=", "Environment=", "llama-server", "A=", *"'\"\\\n $>{}#-"])).map("".join))
def test_any_text_is_read_or_refused(text):
    with suppress(ValueError):
        assert read_text(text, {}, str).words[0].endswith("llama-server")
