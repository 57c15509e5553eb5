"""The rules that span several keys of a recipe: values that are valid alone, and cannot work together."""

import math
import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from harness.backends import BACKENDS, DEVICE_SWITCHES, DOWNLOAD_OPTIONS, FURTHER_SWITCHES, OLD_SWITCHES, is_on
from harness.errors import UsageError
from harness.llama_flags import DOWNLOAD, MODEL, OTHER_DOWNLOADS, PORT, as_flag, flag_named, has_effect
from harness.parsers.command_line import is_router
from harness.recipe.inputs import by_key, in_arguments
from harness.recipe.validation import Mistake, nearest, validate
from harness.recipe.yaml_text import KeyPath
from harness.redaction import HIDDEN, hide_logins, is_secret
from harness.schema.build import APP, CLI, SERVER
from harness.schema.model import Workload
from harness.schema.recipe import CANARY, CANARY_REPLY, ArtifactSettings, ModelSettings, Recipe, Sdist
from harness.schema.settings import MAX_POINTS, OF_A_SERVER, SETTINGS, BenchSettings, ServerSettings

_LOADS_CODE = re.compile(r"env\.((DY)?LD_.*|GGML_BACKEND_PATH)")


def check_recipe(recipe: Recipe) -> None:
    """Hold a `Recipe` that was built in Python to the rules of a recipe file. Raises `UsageError`.

    The values are validated again, because `model_copy` and `model_construct` validate nothing.
    """
    valid, found = validate(Recipe, _as_data(recipe))
    if valid:
        found = [*(found or _not_as_validated(recipe, valid, ())), *contradictions(valid)]
        if HIDDEN in valid.model_dump_json():
            found.append(Mistake((), f"holds {HIDDEN} in place of a secret, as a record's recipe does; give the value"))
    if found:
        lines = (mistake.describe("Recipe") for mistake in found)
        raise UsageError("\n".join(lines), "Fix the recipe, or make it with load_recipe().")


def _as_data(value: Any) -> Any:
    """Return a model as plain data. Unlike `model_dump`, this keeps unknown keys and values of the wrong type."""
    if isinstance(value, BaseModel):
        aliases = {name: field.serialization_alias for name, field in type(value).model_fields.items()}
        return {aliases.get(name) or name: _as_data(item) for name, item in vars(value).items()}
    if isinstance(value, dict):
        return {name: _as_data(item) for name, item in value.items()}
    return [_as_data(item) for item in value] if isinstance(value, list | tuple) else value


def _not_as_validated(given: Any, valid: Any, key: KeyPath) -> Iterator[Mistake]:
    """Yield the values that validation had to convert. The run would use them unconverted."""
    if isinstance(valid, BaseModel) and isinstance(given, type(valid)):
        for name, item in vars(valid).items():
            yield from _not_as_validated(getattr(given, name, None), item, (*key, name))
    elif (tuple(given) if isinstance(given, list) else given) != valid:
        yield Mistake(key, f"is not in its validated form, a {type(valid).__name__}; use Recipe.model_validate()")


def contradictions(recipe: Recipe) -> Iterator[Mistake]:
    """Yield every rule that a valid recipe breaks."""
    yield from _options(recipe)
    yield from _shipping(recipe)
    yield from _artifact(recipe, recipe.artifact) if recipe.artifact else ()
    yield from _run(recipe)
    yield from _model(recipe.model)
    yield from _named_twice(recipe)
    yield from _server(recipe.server) if recipe.server else ()
    yield from _command(recipe, recipe.server.command) if recipe.server and recipe.server.command else ()
    yield from _bench(recipe, recipe.bench) if recipe.bench else ()
    yield from _expectations(recipe)
    yield from _defeated_checks(recipe)


def _defeated_checks(recipe: Recipe) -> Iterator[Mistake]:
    """Yield the settings under which a check would pass without testing anything."""
    args, model = recipe.server_words, recipe.model
    flags = sorted(set(map(as_flag, (*args, *recipe.run.env))))
    for flag in flags:
        if model.path == CANARY and not is_router(recipe) and has_effect(flag, "steers output"):
            yield Mistake(("run",), f"{flag} could dictate the canary's answer; use it with a model of your own")
        if model.chat_template_sha256 and has_effect(flag, "templates"):
            yield Mistake(("model", "chat_template_sha256"), f"{flag} would run another template than the hashed one")
    if model.tokenizer_sha256 and "--override-kv" in flags and "tokenizer." in " ".join(args):
        yield Mistake(("model", "tokenizer_sha256"), "--override-kv would run another tokenizer than the hashed one")


def _options(recipe: Recipe) -> Iterator[Mistake]:
    own, further = BACKENDS[recipe.backend].switch, {FURTHER_SWITCHES[name] for name in recipe.build.backends}
    for name, value in recipe.build.options.items():
        key, switch = ("build", "options", name), OLD_SWITCHES.get(name, name)
        if switch == own and not is_on(value):
            yield Mistake(key, f"switches off the recipe's own backend, {recipe.backend}")
        elif switch in further and not is_on(value):
            yield Mistake(key, "switches off what build.backends names")
        elif switch != own and switch in DEVICE_SWITCHES and switch not in further and is_on(value):
            yield Mistake(
                key, f"switches on a second backend beside {recipe.backend}; if that is meant, use build.backends"
            )
        elif further and (name, is_on(value)) in (("GGML_NATIVE", True), ("GGML_BACKEND_DL", False)):
            yield Mistake(
                key, "cannot be combined with build.backends, whose libraries are chosen when a program starts"
            )
        elif name in DOWNLOAD_OPTIONS and is_on(value):
            yield Mistake(key, "makes the build download something that the pin does not cover")


def _shipping(recipe: Recipe) -> Iterator[Mistake]:
    build, artifact = recipe.build, recipe.artifact
    if build.targets and not {CLI, SERVER, APP} & set(build.targets):
        yield Mistake(
            ("build", "targets"), f"needs {CLI} or {SERVER}, or the single {APP}, or the build could not be verified"
        )
    if build.wheel and (build.targets or build.backends):
        yield Mistake(("build", "wheel"), "a wheel has no programs and one backend; leave out targets and backends")
    if build.wheel and not artifact and not any(isinstance(place, Sdist) for place in recipe.source.from_):
        yield Mistake(("build", "wheel"), "needs a pin with an sdist of llama-cpp-python, such as `default`")
    is_plain = not (artifact.image or artifact.wheel or artifact.python) if artifact else not build.wheel
    if recipe.run.emulate and not is_plain:
        yield Mistake(("run", "emulate"), "works for programs on this host, and not in an image or for a wheel")
    if recipe.run.emulate and recipe.bench:
        yield Mistake(("run", "emulate"), "an emulated CPU's speed means nothing; leave out run.emulate to measure")


def _artifact(recipe: Recipe, artifact: ArtifactSettings) -> Iterator[Mistake]:
    if bool(artifact.bin_dir or artifact.image) == bool(artifact.wheel or artifact.python):
        yield Mistake(("artifact",), "needs `bin_dir` or `image`, or else `wheel` or `python`")
    if artifact.image and any("\n" in value for value in recipe.run.env.values()):
        yield Mistake(("run", "env"), "a container cannot be given a value of several lines")


def _owned_flags(section: str, args: tuple[str, ...]) -> Iterator[Mistake]:
    return (Mistake((section, "args"), f"{word} is not allowed: {why}") for word in args if (why := _why_owned(word)))


def _why_owned(word: str) -> str | None:
    return flag.advice if (flag := flag_named(word)) and flag.effect == "reserved" else None


def _model(model: ModelSettings) -> Iterator[Mistake]:
    if bool(model.hf) == bool(model.path):
        yield Mistake(("model",), "needs either `path` or `hf`")
    for key in ("revision", "file"):
        if getattr(model, key) and not model.hf:
            yield Mistake(("model", key), "belongs to a repository, and model.hf names none")
    for key in ("quantize", "original", "imatrix"):
        if getattr(model, key) and model.path == CANARY:
            yield Mistake(("model", key), "does not apply to the canary; name a model of your own")
    if model.path == CANARY and model.workload not in (None, Workload.CHAT):
        yield Mistake(("model", "workload"), "the canary is a chat model; name a model of your own")


def _named_twice(recipe: Recipe) -> Iterator[Mistake]:
    args = recipe.server_words
    flagged = {each.role for each in in_arguments(args, recipe.run.env)}
    for key, role, _ in by_key(recipe.model):
        if role == key and role in flagged:
            yield Mistake(("model", key), "is also named in the arguments, which would replace the hashed file")


def _server(server: ServerSettings) -> Iterator[Mistake]:
    yield from _owned_flags("server", server.args)
    held_out = server.held_out
    if held_out and (held_out.match == "command") != bool(held_out.command):
        yield Mistake(("server", "held_out", "command"), "goes with `match: command`, and with no other")


def _command(recipe: Recipe, line: tuple[str, ...]) -> Iterator[Mistake]:
    key, artifact = ("server", "command"), recipe.artifact
    if MODEL.values(line) or line[0].startswith("-"):
        yield Mistake(key, "is not expanded; make the recipe with load_recipe()")
    if "model" not in recipe.model_fields_set and not is_router(recipe):
        does = "downloads its model" if DOWNLOAD.values(line) else "names no model"
        yield Mistake(key, f"{does}; name the file with -m, or with --model as a path or hf:ORG/NAME/FILE.gguf")
    for word in filter(OTHER_DOWNLOADS.has, line):
        yield Mistake(key, f"{word} downloads weights that cannot be hashed first; name the file itself")
    if not all(port.isdecimal() and int(port) < 2**16 for port in PORT.values(line)):
        yield Mistake(key, "its --port is not the number of a port")
    if is_router(recipe) and not recipe.model.is_unnamed:
        yield Mistake(key, "starts a router, which has models of its own; leave out `model` and --model")
    if is_router(recipe) and (recipe.bench or recipe.compare or (artifact and artifact.image)):
        yield Mistake(
            key, "a router cannot be measured, compared or started in an image; start it, and use check-server"
        )


def _run(recipe: Recipe) -> Iterator[Mistake]:
    run = recipe.run
    yield from _owned_flags("run", run.args)
    for name in run.env:
        if reason := _why_owned(name):
            yield Mistake(("run", "env", name), f"is not allowed: {reason}")
    yield from _devices(recipe)
    if run.prompt.startswith("/") or not run.prompt.strip():
        yield Mistake(("run", "prompt"), "llama-cli does not answer a prompt that is blank or starts with '/'")
    if recipe.model.path == CANARY and run.tokens < len(CANARY_REPLY):
        yield Mistake(("run", "tokens"), f"the canary needs {len(CANARY_REPLY)} tokens to say {CANARY_REPLY}")
    if not recipe.has_devices and isinstance(run.gpu_layers, int) and run.gpu_layers > 0:
        yield Mistake(("run", "gpu_layers"), "the cpu backend has no device to take layers")


def _devices(recipe: Recipe) -> Iterator[Mistake]:
    run = recipe.run
    for name in ("devices", "tensor_split"):
        if not recipe.has_devices and getattr(run, name):
            yield Mistake(("run", name), "the cpu backend has no devices")
    if run.devices and run.tensor_split and len(run.devices) != len(run.tensor_split):
        yield Mistake(("run", "tensor_split"), "needs one share for each of run.devices")


def _bench(recipe: Recipe, bench: BenchSettings) -> Iterator[Mistake]:
    if not (bench.prefill.depths or bench.decode.depths or bench.server):
        yield Mistake(("bench",), "measures nothing: give prefill or decode a depth")
    if math.prod(map(len, bench.sweep.values())) > MAX_POINTS:
        yield Mistake(("bench", "sweep"), f"has more than {MAX_POINTS} combinations")
    for name, values in bench.sweep.items():
        yield from (Mistake(("bench", "sweep", name), text) for text in _swept(recipe, name, values))
        if name.startswith("env.LLAMA_ARG_") and not bench.server:
            yield Mistake(("bench", "sweep", name), "llama-bench does not read it; sweep the setting, or use --server")
        if name in ("context", *OF_A_SERVER) and not bench.server:
            yield Mistake(("bench", "sweep", name), "llama-bench has no such setting; use depths, or --server")
    if bench.quants and recipe.model.path == CANARY:
        yield Mistake(("bench", "quants"), "does not apply to the canary; give safetensors or a 16-bit GGUF")


def _swept(recipe: Recipe, name: str, values: tuple[str, ...]) -> Iterator[str]:
    if name not in SETTINGS and not name.startswith("env."):
        yield f"unknown setting; {nearest(name, [*SETTINGS, 'env.NAME'])}"
        return
    if _LOADS_CODE.fullmatch(name):
        yield "could load code that is not this build's; use `compare`, which verifies each side"
    variable = name.removeprefix("env.")
    if name.startswith("env.") and any(is_secret(variable, value) or hide_logins(value) != value for value in values):
        yield "is a secret, and swept values are shown and recorded; give one value in run.env"
        return
    for value in values:
        try:
            changed = recipe.model_copy(update={"run": recipe.run.changed({name: value})})
        except ValidationError:
            yield f"{value!r} is not valid for it"
        else:
            yield from (mistake.text for mistake in _run(changed) if mistake.key == ("run", *name.split(".", 1)))


def _expectations(recipe: Recipe) -> Iterator[Mistake]:
    expect, offload, layers = recipe.expect, recipe.expected_offload, recipe.run.gpu_layers
    if not recipe.has_devices and offload != "none":
        yield Mistake(("expect", "offload"), f"the cpu backend cannot offload, so {offload!r} can never hold")
    elif layers == 0 and offload != "none" and not (offload == "partial" and recipe.run.args):
        yield Mistake(("expect", "offload"), f"{offload!r} cannot hold with run.gpu_layers 0; expect 'none'")
    if offload == "none":
        for name in ("device", "min_layers", "min_devices"):
            if getattr(expect, name) is not None:
                yield Mistake(("expect", name), "asks for weights on a device, while expect.offload is 'none'")
    elif isinstance(layers, int) and (expect.min_layers or 0) > layers:
        yield Mistake(("expect", "min_layers"), f"is more than run.gpu_layers, which is {layers}")
