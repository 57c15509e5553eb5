"""Every name that a release has offered. fixtures/promised.yaml only ever grows."""

import inspect
import json
import re
import subprocess
import sys
from enum import EnumType

import typer
import yaml
from typer.testing import CliRunner

import harness as api
from harness.cli.main import app
from harness.errors import Exit
from harness.schema.audit import Audit
from harness.schema.bundle import Bundle
from harness.schema.cache import Entry
from harness.schema.doctor import Diagnosis
from harness.schema.explanation import Explanation
from harness.schema.gate import Gate
from harness.schema.matrix import Matrix
from harness.schema.self_test import SelfTest
from tests.support.command import FIXTURES, ROOT, need
from tests.support.records import captured


def python_names():
    yield "python", api.__all__
    for name in api.__all__:
        if inspect.isfunction(function := getattr(api, name)):
            parameters = enumerate(inspect.signature(function).parameters.values())
            yield f"python {name}", [_parameter(*each) for each in parameters]
    yield (
        "python HarnessError",
        [name for name in ("summary", "hint", "exit_code") if hasattr(api.HarnessError(""), name)],
    )
    source = "".join(path.read_text() for path in ROOT.glob("harness/**/*.py"))
    yield "variables", re.findall(r"LLAMA_HARNESS_\w+", source)
    yield "exit codes", [f"{code.name}={code.value}" for code in Exit]


def _parameter(position, parameter):
    place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}."
    return f"{place}{parameter.name}{'' if parameter.default is parameter.empty else f'={parameter.default}'}"


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each not in arguments and not each.hidden]
        places = [f"{position}.{each.name}" for position, each in enumerate(arguments)]
        yield f"command {name}", [*places, *(flag for each in options for flag in (*each.opts, *each.secondary_opts))]
        for each in options:
            if choices := isinstance(kind := each.type_descriptor.annotation, EnumType) and kind:
                yield f"command {name} {each.opts[0]}", list(map(str, choices))


def keys_in(schema, path, definitions):
    """Keys and the words that a key may hold. A part that several keys share is listed once, under the first."""
    if reference := schema.get("$ref"):
        schema = definitions.pop(reference.rpartition("/")[2], {})
    if words := schema.get("enum") or list(schema.get("properties", ())):
        yield path, list(map(str, words))
    for key, inner in schema.get("properties", {}).items():
        yield from keys_in(inner, f"{path}.{key}", definitions)
    for inner in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        yield from keys_in(inner, path, definitions) if isinstance(inner, dict) else ()


def keys_of_models():
    shared = set()
    models = {"record": api.Record, "matrix file": Matrix, "explain": Explanation, "doctor": Diagnosis}
    models |= {"self-test": SelfTest, "bundle": Bundle}
    for name, model in (models | {"audit": Audit, "gate": Gate, "clean.entries": Entry}).items():
        schema = model.model_json_schema(mode="serialization")
        definitions = {key: value for key, value in schema.get("$defs", {}).items() if key not in shared}
        shared |= definitions.keys()
        yield from keys_in(schema, name, definitions)


def keys_of_commands(folder, project):
    runs = [captured(name, folder / "logs") for name in ("served", "fallback")]
    subprocess.run([need("openssl"), "genpkey", "-algorithm", "ed25519", "-out", "key.pem"], check=True)
    for name, args in {
        "attest": ["attest", runs[0], "--key", "key.pem"],
        "audit of several": ["audit", *runs],
        "diff": ["diff", *runs],
        "report": ["report"],
        "matrix --list": ["matrix", "--list"],
        "matrix": ["matrix", "--only", "metal" if sys.platform == "linux" else "hip"],
        "matrix --emit github": ["matrix", "--emit", "github"],
        "pin": ["pin", "master", "--source", project.path],
        "clean": ["clean"],
        "an error": ["verify", "no-such-recipe"],
    }.items():
        yield from _keys(json.loads(CliRunner().invoke(app, [*map(str, args), "--json"]).stdout), name)


def _keys(data, path):
    for item in data if isinstance(data, list) else ():
        yield from _keys(item, path)
    if isinstance(data, dict):
        yield path, list(data)
        for key, value in data.items():
            yield from _keys(value, f"{path}.{key}")


def offered(folder, project):
    groups = [*python_names(), *flags(), *keys_of_models(), *keys_of_commands(folder, project)]
    return {(group, name) for group, names in groups for name in names}


def test_what_is_offered_is_what_was_promised(tmp_path, project):
    groups = yaml.load((FIXTURES / "promised.yaml").read_text(), yaml.BaseLoader)
    promised, now = {(group, name) for group, names in groups.items() for name in names}, offered(tmp_path, project)
    assert sorted(promised - now) == [], "a release has offered these, so they must stay"
    assert sorted(now - promised) == [], "if these are to stay for good, add them to promised.yaml"
