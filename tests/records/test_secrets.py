"""Secrets in a run's files, and the store."""

import io
import json
import re
import shlex
import subprocess
import sys
import tomllib
import tracemalloc
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import load_recipe
from harness.errors import UsageError
from harness.parsers.llama_log import read_facts
from harness.parsers.trace import last_graph
from harness.records import store
from harness.records.settings import secrets_of
from harness.redaction import HIDDEN, Secrets
from harness.schema.observation import Observation, TensorTable
from harness.schema.results import Reason
from harness.system import files, hidden_files, logfile
from harness.system.hidden_files import copy_hiding, hide_in_file
from tests.support.command import FIXTURES, wait_for

TOKEN = "sk-planted0123456789abcdef"
AWKWARD = "planted\"it's \\ a/b&\N{LATIN SMALL LETTER E WITH ACUTE}\N{KEY}\tplanted"
ESCAPES = {
    "plain": str,
    "json": json.dumps,
    "json in json": lambda text: json.dumps(json.dumps(text)),
    "json with slashes": lambda text: json.dumps(text, ensure_ascii=False).replace("/", "\\/"),
    "all \\u": lambda text: "".join(f"\\u{unit}" for unit in text.encode("utf-16-be").hex(" ", 2).upper().split()),
    "repr": repr,
    "ascii": ascii,
    "bytes": lambda text: repr(text.encode()),
    "url": quote,
    "url twice": lambda text: quote(quote(text)),
    "form": quote_plus,
    "shell": shlex.quote,
    "shell in json": lambda text: json.dumps(shlex.quote(text)),
}


def of(*values):
    return Secrets.among([{"MY_TOKEN": value} for value in values], ())


def hidden(name, content, secrets):
    path = Path(name)
    path.write_bytes(content.encode())
    hide_in_file(path, secrets)
    once = files.signature(path)
    hide_in_file(path, secrets)
    assert files.signature(path) == once
    return path.read_bytes().decode()


@pytest.mark.parametrize("escape", ESCAPES)
@pytest.mark.parametrize("name", ["client.log", "run.terminal.txt"])
def test_escaped_forms_are_hidden(name, escape):
    text = hidden(name, f"a\nsent {ESCAPES[escape](AWKWARD)}.\nb\n", of(AWKWARD))
    assert re.fullmatch(r"a\nsent [b\"'\\]*\[hidden\][\"'\\]*\.\nb\n", text)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_value_of_several_lines_keeps_the_line_numbers(newline):
    text = hidden("run.log", f"a{newline}abc{newline}def{newline}ghi{newline}z{newline}", of("abc\ndef\nghi"))
    assert text.splitlines() == ["a", HIDDEN, "", "", "z"]


@given(st.text(min_size=8).filter(lambda text: len(text.strip()) >= 8), st.text(), st.booleans())
def test_json_stays_valid_and_only_strings_change(secret, around, as_ascii):
    data = {secret: 12345678, "said": [around + secret + around], "n": None}
    found = json.loads(hidden("requests.jsonl", json.dumps(data, ensure_ascii=as_ascii) + "\n", of(secret, "12345678")))
    assert found | {"said": None} == data | {"said": None}
    assert secret not in found["said"][0] or secret in HIDDEN


def test_hashes_and_fixed_words_stay_in_json():
    digest = "12345678" * 8
    answer = {"role": "assistant", "created": 12345678, "content": "assistant"}
    row = {"sha256": digest, "key": digest, "path": "/v1/chat/completions", "answer": json.dumps(answer)}
    found = json.loads(hidden("requests.jsonl", json.dumps(row), of(digest, "12345678", "assistant", "completions")))
    assert found == row | {"key": HIDDEN, "answer": json.dumps(answer | {"content": HIDDEN})}


def test_an_observation_keeps_its_facts_and_agrees_with_the_log():
    secrets, path = of("llvmpipe", "12345678", "model_path"), "/models/llvmpipe/m.gguf"
    seen = Observation(
        log_format="text",
        status=0,
        reply="llvmpipe",
        thinking="",
        loaded={"/lib/path": "12345678" * 8},
        memory_bytes=12345678,
        model_path=path,
        model_unchanged=True,
        table=TensorTable(blocks=1, sizes={}),
        imitates_log=False,
        skipped_devices={"Vulkan0": "llvmpipe (LLVM)"},
    )
    stored = Observation.model_validate_json(hidden("run.observed.json", seen.model_dump_json(indent=1), secrets))
    assert stored == seen.model_copy(update={"reply": HIDDEN, "model_path": f"/models/{HIDDEN}/m.gguf"})
    hidden("run.log", f"llama_model_loader: loaded meta data with 3 tensors from {path} (version GGUF V3)\n", secrets)
    assert read_facts(logfile.from_file(Path("run.log")), "text").load.path == stored.model_path


def facts_of(path, origin):
    """What the parsers read, without the model's path and the text that they quote."""
    facts = read_facts(logfile.from_file(path), origin)
    assert facts.load.path
    facts.load.path = None
    facts = (facts, last_graph(logfile.from_file(path), origin))
    return re.sub(r"""(?:text|summary)=('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", "", repr(facts))


@pytest.mark.parametrize("log", sorted((FIXTURES / "logs").iterdir()), ids=lambda log: log.name)
@pytest.mark.parametrize("words", [r"\w{8,}", r"[a-zA-Z]+ [a-zA-Z]+", r"\b\w[\w :=.]{6}\w"])
def test_no_secret_changes_what_is_read_from_a_log(log, words):
    text, origin = log.read_text(), "json" if log.suffix == ".jsonl" else "text"
    untimed = re.sub(r'(?m)^[\d.]+ [IWED] |^\{.*?"msg":', "", text)
    values = sorted({word for word in re.findall(words, untimed) if not re.search(r'["\\]|^[\d. ]+$', word)})
    Path("run.log").write_text(text)
    before = facts_of(Path("run.log"), origin)
    assert hidden("run.log", text, of(*values[:: len(values) // 100 + 1], "llvmpipe")) != text
    assert facts_of(Path("run.log"), origin) == before


@pytest.mark.parametrize(
    ("secret", "line"),
    [
        ("llvmpipe", "  Vulkan0: llvmpipe (LLVM 15.0.6, 256 bits) (2048 MiB, 2048 MiB free)"),
        ("FLASH_ATTN", "node # 21 (FLASH_ATTN):  __fattn__-0 (   1K) [  CPU         ] use=1,c=1:"),
        ("der: - kv", "llama_model_loader: - kv 1: general.name str = offloaded 9/9 layers"),
        ("shared object", "libx.so: cannot open shared object file"),
    ],
)
@pytest.mark.parametrize("times", [1, 300])
def test_llama_cpps_own_words_stay(secret, line, times):
    assert hidden("run.log", f"{line}\nTOKEN {secret}\n" * times, of(secret)) == f"{line}\nTOKEN {HIDDEN}\n" * times


@pytest.mark.parametrize(
    "line", ["error: invalid argument: planted-value", "load_tensors: CPU model buffer size = 1.00 MiB planted-value"]
)
def test_what_llama_cpp_quotes_is_hidden(line):
    assert hidden("run.log", line, of("planted-value")) == line.replace("planted-value", HIDDEN)


@pytest.mark.parametrize("separator", [" ", "\n"])
@pytest.mark.parametrize("secret", ["planted-value", "plan\nted\nval", "https://h/?token=planted-login", TOKEN])
def test_a_secret_is_found_wherever_the_stream_is_cut(monkeypatch, separator, secret):
    for name, size in (("_PIECE_BYTES", 7), ("_LONGEST_LINE", 50), ("_OVERLAP_BYTES", 100)):
        monkeypatch.setattr(hidden_files, name, size)
    text, secrets = "".join(f"{'x' * n} {secret}{separator}" for n in range(90)), of("planted-value", "plan\nted\nval")
    assert hidden("run.log", text, secrets) == secrets.hide(text)


@pytest.mark.parametrize("separator", [b" ", b"\n"])
def test_memory_does_not_grow_with_the_log(separator):
    log = Path("server.log")
    log.write_bytes((b"x" * 99 + separator) * 600_000 + b"planted-value")
    tracemalloc.start()
    hide_in_file(log, of("planted-value"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 << 20
    assert log.read_bytes().endswith(separator + HIDDEN.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_copy_has_no_secret(encoding):
    copy_hiding(io.BytesIO("a planted-value\r\nb".encode(encoding)), Path("server.log"), of("planted-value"))
    assert Path("server.log").read_bytes() == b"a [hidden]\r\nb"


def test_every_source_of_secrets(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://me:planted%2F1@proxy.invalid")
    monkeypatch.setenv("KEY_OF_MINE", "planted-2")
    overrides = [
        "server.api_key_env=KEY_OF_MINE",
        "server.client=[curl, --password=planted-3, -H, 'Authorization: Bearer planted-4', --token, planted-5]",
        "server.held_out={path: a.csv, expected: 1, command: [env, JUDGE_TOKEN=planted-6, score]}",
        "build.options.MY_SECRET=planted-7",
        "server.args=[--api-key, 'planted-8,planted-9']",
        "run.args=[--override-kv, 'tokenizer.ggml.add_bos_token=bool:false']",
    ]
    secrets = secrets_of(load_recipe(overrides=overrides)) | secrets_of(None, "planted-0")
    assert {"planted/1", *(f"planted-{n}" for n in (0, *range(2, 10)))} <= set(secrets.values)
    assert "bool:false" not in secrets.values
    assert "planted" not in repr(secrets)


def test_a_variable_for_a_container_is_a_source_too():
    options = "artifact={image: a, image_options: [-e, A_TOKEN=planted-1, --env=B_KEY=planted-2, -u, 'me:www-data']}"
    values = secrets_of(load_recipe(overrides=[options])).values
    assert {"planted-1", "planted-2"} <= set(values)
    assert "www-data" not in values


@pytest.mark.parametrize("name", ["client.log", "run.terminal.txt", "requests.jsonl", "client.observed.json"])
def test_a_token_that_nobody_named_is_hidden_in_every_file(name):
    line = json.dumps({"reply": f"sent {TOKEN} for task-0123456789abcdef0123456789"}) + "\n"
    assert hidden(name, line, of()) == line.replace(TOKEN, HIDDEN)


def test_a_record_keeps_its_fingerprint():
    record = {"id": "12345678", "fingerprint": {"env": {"MY_TOKEN": "12345678"}, "text": "12345678"}}
    assert of("12345678").hide_in(record) == record


def test_a_killed_harness_leaves_no_secret(tmp_path):
    script = """if True:
        import sys
        from pathlib import Path
        from harness.records.run_folder import hidden_if_killed
        from harness.redaction import Secrets
        from harness.system import process
        with hidden_if_killed(Path("other"), Secrets(("planted-value",))):
            pass
        with hidden_if_killed(Path("run"), Secrets(("planted-value",))):
            talk = "while sleep 0.01; do echo planted-value; done"
            process.run(["sh", "-c", talk], timeout=60, log=Path("run/live/server.log"))
    """
    log, other = tmp_path / "run/live/server.log", tmp_path / "other/run.log"
    for path in (log, other):
        path.parent.mkdir(parents=True)
        path.write_text("planted-value\n")
    with subprocess.Popen([sys.executable, "-c", script]) as command:
        wait_for(lambda: log.read_text().count("planted") > 3)
        command.kill()
    wait_for(lambda: "planted" not in log.read_text())
    assert other.read_text() == "planted-value\n"


def test_a_newer_format_has_its_reason():
    Path("record.json").write_text('{"format": 99}')
    with pytest.raises(UsageError) as raised:
        store.read(Path())
    assert raised.value.reason is Reason.NEWER_FORMAT


def test_the_judges_hash_covers_the_pure_layers():
    package = Path(harness.__file__).parent
    contract = tomllib.loads((package.parent / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][-1]
    names = [name.removeprefix("harness.").replace(".", "/") for name in contract["source_modules"]]
    wanted = [path for name in names for pattern in (f"{name}.py", f"{name}/**/*.py") for path in package.glob(pattern)]
    assert {*wanted, package / "features/run/checks/canary.py"} <= set(store.judging_sources())


def test_a_comparison_keeps_the_ids_by_which_the_gate_finds_its_sides():
    sides = {"a": "20270101T000000Z-llama.cpp-cuda-000001", "b": "20270101T000009Z-llama.cpp-cuda-000002"}
    hidden = of("llama.cpp").hide_in({"comparison": sides, "differences": [sides]})
    assert hidden["comparison"] == sides
    assert "llama.cpp" not in str(hidden["differences"])


@pytest.mark.parametrize(
    "script",
    [
        "client --api-key planted-1; echo done",
        "curl -H 'Authorization: Bearer planted-1' $URL",
        "PGPASSWORD=planted-1 psql",
        "curl -u ada:planted-1 $URL",
        "echo it's; client --token planted-1",
    ],
)
def test_a_secret_inside_a_shell_script_is_found(script):
    assert "planted-1" in Secrets.among([], ["sh", "-ec", script]).values


def test_a_variable_inside_a_shell_script_is_no_secret():
    script = 'client --api-key "$MY_OWN_KEY" -H "Authorization: Bearer ${MY_OWN_KEY}"'
    assert not Secrets.among([], ["sh", "-c", script]).values


def fixed_words(schema, definitions):
    """Yield a piece of a record around each fixed word that its schema allows."""
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    yield from (word for word in schema.get("enum", [schema.get("const")]) if isinstance(word, str))
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from fixed_words(inner, definitions)
    for key, inner in schema.get("properties", {}).items():
        yield from ({key: piece} for piece in fixed_words(inner, definitions))


def test_no_secret_changes_a_fixed_word_of_a_record():
    schema = harness.Record.model_json_schema()
    pieces = list(fixed_words(schema, schema["$defs"]))
    assert {"kind": "check-server"} in pieces
    assert of(*re.findall(r'"([^"]+)"}', json.dumps(pieces))).hide_in(pieces) == pieces


def test_a_record_and_an_observation_follow_the_same_rules():
    data = {"notices": ["planted-value"], "cwd": "planted-value", "client": ["--token", "x"], "name": "planted-value"}
    wanted = data | {"notices": [HIDDEN], "cwd": HIDDEN, "client": ["--token", HIDDEN]}
    assert of("planted-value").hide_in(data) == wanted
    assert json.loads(hidden("run.observed.json", json.dumps(data), of("planted-value"))) == wanted


def test_arguments_in_one_string_keep_what_follows_a_secret():
    conditions = {"args": f"--api-key {HIDDEN} --mlock"}
    assert of().hide_in(conditions) == conditions
