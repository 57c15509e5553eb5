"""List the files that a recipe names. Their content can change a build or a verdict.

The model's own files are left to `record.model`, so that a run hashes them only once.
"""

import csv
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from harness.llama_flags import ADAPTER, CONTROL_VECTOR, DRAFT, KEPT_OUT, PROJECTOR, ROUTER
from harness.schema.model import Role
from harness.schema.recipe import NO_PROJECTOR, ExtraSettings, ModelSettings, Recipe

_NAMES_AN_OUTPUT = re.compile(
    r"-o|-lcd|--(log-file|logdir|output(-file)?|slot-save-path|lookup-cache-dynamic)"
    r"|(.*_)?(LOG|OUTPUT)(_?(FILE|PATH))?"
)
_NAMES_A_SECRET = re.compile(r"key|token(?!i)|secret|pass|credential|auth|netrc", re.IGNORECASE)
_INTERPRETER = re.compile(r"python[\d.]*|uvx?|node|npx|(ba|da|z)?sh|env|ruby|perl")
_PRESET_KEY = re.compile(r"(?m)^[ \t]*([\w-]+)([ \t]*=[ \t]*)([^\r\n;#]*[^\s;#])")
_SHARD = re.compile(r"(.*)-00001-of-(\d{5})\.gguf", re.DOTALL)
_CMAKE_CALL = re.compile(r'^[ \t]*(include|set)\s*\(\s*("[^"]*"|[^\s)]+)\s*("[^"]*"|[^\s)]*)', re.I | re.MULTILINE)
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_MAX_TEXT_BYTES = 1 << 20
_MAX_INCLUDES = 256


@dataclass(frozen=True)
class InputFile:
    """A path that a setting names. The file need not exist."""

    key: str
    """`SETTING[POSITION]`, which is the same on every host."""
    paths: tuple[Path, ...]
    """The file, then those that are read with it: further shards, or what a CMake file includes."""
    is_secret: bool = False


def input_files(recipe: Recipe) -> list[InputFile]:
    """Return the recipe's input files. Compilers belong to the host, so of build programs only scripts are listed."""
    build = build_files(recipe.build.options, recipe.build.env)
    found = [each for each in build if not is_compiled(each.paths[0])]
    found += [*_in_variables("run.env", recipe.run.env), *_in_words("run.args", recipe.run.args)]
    found += [InputFile(f"source.patches.{n}[0]", (Path(path),)) for n, path in enumerate(recipe.source.patches)]
    against = recipe.compare.against.patches if recipe.compare and recipe.compare.against else ()
    found += [InputFile(f"compare.against.patches.{n}[0]", (Path(path),)) for n, path in enumerate(against)]
    found += [*_original_weights(recipe.model.original), *_one_file("model.imatrix", recipe.model.imatrix)]
    found += [_extra_model(key, Path(each.path)) for key, _, each in by_key(recipe.model) if each.path.startswith("/")]
    if server := recipe.server:
        found += [*_in_words("server.args", server.args), *_one_file("server.template", server.template)]
        found += _in_words("server.command", ("", *server.command[1:]))  # its program is not the one that runs
        found += _in_command("server.client", server.client, recipe)
        if server.held_out:
            found += _one_file("server.held_out.path", server.held_out.path)
            found += _in_command("server.held_out.command", server.held_out.command, recipe)
    if recipe.bench:
        found += _one_file("bench.text", recipe.bench.text)
        found += _in_variables("bench.sweep", {name: ",".join(values) for name, values in recipe.bench.sweep.items()})
    return found


def build_files(options: Mapping[str, str], env: Mapping[str, str]) -> list[InputFile]:
    """Return the files that CMake options and build variables name, such as a toolchain file."""
    return [*_in_variables("build.options", options), *_in_variables("build.env", env)]


def model_files(recipe: Recipe) -> list[Path]:
    """Return the files at the recipe's model.path on this host: a GGUF's shards, an archive, or a folder's files."""
    path = Path(recipe.model.path or "")
    return list(filter(is_file, (*with_shards(path), *path.rglob("*")))) if path.is_absolute() else []


def files_named_by(words: Iterable[str]) -> set[Path]:
    """Return the existing files that arguments or variables name by absolute paths, with their further shards."""
    return {path for word in words for named in _paths_in(word) for path in with_shards(named) if is_file(path)}


def model_bytes(recipe: Recipe) -> int:
    return sum(path.stat().st_size for path in model_files(recipe))


def is_file(path: Path) -> bool:
    """Whether `path` is a stored file. Unlike `Path.is_file`, this accepts any text and never raises."""
    return path.parts[1:2] not in (("proc",), ("sys",)) and os.path.isfile(path)  # noqa: PTH113


def _one_file(setting: str, path: str | None) -> list[InputFile]:
    return [InputFile(f"{setting}[0]", (Path(path),))] if path else []


def _in_variables(section: str, variables: Mapping[str, str]) -> Iterator[InputFile]:
    for name, value in variables.items():
        yield from _in_value(f"{section}.{name}", name, value)


def _in_words(setting: str, words: Sequence[str]) -> Iterator[InputFile]:
    for index, word in enumerate(words):
        flag = word.partition("=")[0] if word.startswith("-") else words[index - 1] if index else ""
        yield from _in_value(f"{setting}.{index}", flag.replace("_", "-") if flag.startswith("-") else "", word)


def _in_value(setting: str, name: str, value: str) -> Iterator[InputFile]:
    """`name` is the flag or variable that takes the value."""
    if _NAMES_AN_OUTPUT.fullmatch(name) or (setting.startswith("server.command") and KEPT_OUT.has(name)):
        return
    for position, path in enumerate(_paths_in(value)):
        paths = _with_includes(path) if path.suffix == ".cmake" or "TOOLCHAIN" in name else with_shards(path)
        paths = _of_a_router(path) if ROUTER.has(name) else paths
        yield InputFile(f"{setting}[{position}]", paths, bool(_NAMES_A_SECRET.search(name)))


def _of_a_router(path: Path) -> tuple[Path, ...]:
    """Return the models in a folder, or a preset and the files that it names."""
    if is_file(path):
        return (path, *sorted(files_named_by(preset_to_run(path).splitlines())))
    return tuple(sorted([*path.glob("*.gguf"), *path.glob("*/*.gguf")])) or (path,)


def preset_to_run(path: Path) -> str:
    """Return a preset with full paths, and without the keys that are kept out of a command line.

    llama-server looks for its files in the working folder, which is taken to be this one or one around the preset.
    """

    def changed(found: re.Match[str]) -> str:
        if any(KEPT_OUT.has(dashes + found[1]) for dashes in ("", "-", "--")):
            return ""
        full = (each for folder in (Path.cwd(), *path.parents) if is_file(each := folder / found[3]))
        return f"{found[1]}{found[2]}{next(full, found[3])}"

    return _PRESET_KEY.sub(changed, _start_as_text(path))


def preset_values(line: Sequence[str]) -> list[dict[str, str]]:
    """Return each setting of the presets that a command line names."""
    texts = (_start_as_text(Path(path)) for path in ROUTER.values(line))
    return [{key.replace("-", "_").upper(): value} for text in texts for key, _, value in _PRESET_KEY.findall(text)]


def _paths_in(value: str) -> list[Path]:
    """Return each absolute path that `value` may hold, as in `FILE:SCALE,FILE` or `-include FILE`."""
    if value.startswith("/") and os.path.exists(value):  # noqa: PTH110
        return [Path(value)]
    quoted = re.findall(r"""["'](/[^"']+)["']""", value)
    pieces = (*re.split(r"[,;:=]", value), *re.split(r"""[,;:=\s"']""", value), *quoted)
    words = (re.sub(r"^(@|-[A-Za-z]+)", "", piece) for piece in pieces)
    return [Path(word) for word in dict.fromkeys(words) if word.startswith("/") and not word.startswith("//")]


def _in_command(setting: str, words: Sequence[str], recipe: Recipe) -> Iterator[InputFile]:
    """A script may also be beside the weights, or on the PATH. Its key is the same wherever it is found."""
    # An interpreter belongs to the host, as a compiler does.
    yield from (each for each in _in_words(setting, words) if not _INTERPRETER.fullmatch(each.paths[0].name))
    weights = recipe.model.original or recipe.model.path or ""
    for index, word in enumerate(words):
        if word.startswith("/"):
            continue
        if "." in word and weights and is_file(Path(weights, word)):
            yield InputFile(f"{setting}.{index}[0]", (Path(weights, word),))
        elif index == 0 and not _INTERPRETER.fullmatch(word) and (program := shutil.which(word)):
            yield from () if is_compiled(Path(program)) else [InputFile(f"{setting}.0[0]", (Path(program),))]


def _original_weights(original: str | None) -> list[InputFile]:
    """The weights have a key of their own, because older records hold only the tokenizer's and the template's files."""
    if not original or original.startswith("hf:"):
        return []
    paths: list[Path] = []
    with suppress(OSError):
        patterns = ("*", "model/*", "additional_chat_templates/*", "model/additional_chat_templates/*")
        found = (path for pattern in patterns for path in sorted(Path(original).glob(pattern)))
        paths = [path for path in found if path.suffix in _TOKENIZER_SUFFIXES and not path.name.startswith(".")]
    tensors = tuple(sorted([*Path(original).glob("*.safetensors"), *Path(original).glob("model/*.safetensors")]))
    small = InputFile("model.original[0]", tuple(paths) or (Path(original),))
    return [small, InputFile("model.original[1]", tensors)] if tensors else [small]


def _extra_model(key: str, path: Path) -> InputFile:
    inside = sorted(each for each in path.glob("*") if each.suffix in (".safetensors", ".json"))
    return InputFile(f"model.{key}[0]", tuple(inside) or with_shards(path))


def with_shards(path: Path) -> tuple[Path, ...]:
    if not (name := _SHARD.fullmatch(path.name)):
        return (path,)
    return (path, *(path.with_name(f"{name[1]}-{n:05}-of-{name[2]}.gguf") for n in range(2, int(name[2]) + 1)))


def _with_includes(first: Path) -> tuple[Path, ...]:
    """Return a CMake file, the files that it includes at any depth, and the scripts and headers that they name."""
    paths, variables = [first], dict[str, str]()
    named: list[Path] = []
    for path in paths:
        for included in _includes(path, variables):
            if included not in paths and len(paths) < _MAX_INCLUDES:
                paths.append(included)
        named += _named_files(path, variables)
    return tuple(dict.fromkeys((*paths, *named[:_MAX_INCLUDES])))


def _named_files(path: Path, variables: Mapping[str, str]) -> list[Path]:
    """Return the text files that a CMake file names by path, such as a compiler's wrapper or a forced header."""
    lines = (_expand(line.partition("#")[0], variables) for line in _start_as_text(path).splitlines())
    found = (each for line in lines for each in _paths_in(re.sub("[()]", " ", line)))
    return [each for each in _existing(found) if b"\0" not in _start_of(each, 64)]


def _start_as_text(path: Path) -> str:
    return os.fsdecode(_start_of(path, _MAX_TEXT_BYTES))


def _includes(path: Path, variables: dict[str, str]) -> Iterator[Path]:
    """Follow `set` and `include`. A path that starts with an unknown variable is looked for beside `path`."""
    variables |= {"CMAKE_CURRENT_LIST_DIR": str(path.parent)}
    for command, *arguments in _CMAKE_CALL.findall(_start_as_text(path)):
        name, value = (_expand(each.strip('"'), variables) for each in arguments)
        if command.lower() == "set":
            variables[name] = value[:4096]
            continue
        name = name.rpartition("}")[2].lstrip("/") if "}" in name else name
        yield from _existing([path.parent / name, path.parent / f"{name}.cmake"])


def _expand(text: str, variables: Mapping[str, str]) -> str:
    def value_of(found: re.Match[str]) -> str:
        return (os.environ if found[1] else variables).get(found[2], found[0])

    return re.sub(r"\$(ENV)?\{(\w+)\}", value_of, text)


def _existing(paths: Iterable[Path]) -> list[Path]:
    return [path.resolve() for path in paths if is_file(path)]


def is_compiled(path: Path) -> bool:
    return b"\0" in _start_of(path, 64) and os.access(path, os.X_OK)


def _start_of(path: Path, count: int) -> bytes:
    with suppress(OSError):
        if is_file(path):
            with path.open("rb") as file:
                return file.read(count)
    return b""


class Named(NamedTuple):
    """A file that llama.cpp's own arguments load beside the model."""

    role: Role
    path: str
    scale: float | None = None


def by_key(model: ModelSettings) -> Iterator[tuple[str, Role, ExtraSettings]]:
    """Yield each file that is loaded beside the model: its dotted key under `model`, its role and its settings."""
    if model.projector and model.projector.path != NO_PROJECTOR:
        yield "projector", "projector", model.projector
    if model.draft:
        yield "draft", "draft", model.draft
    yield from ((f"adapters.{n}", "adapter", each) for n, each in enumerate(model.adapters))
    yield from ((f"control_vectors.{n}", "control vector", each) for n, each in enumerate(model.control_vectors))


def in_arguments(args: Sequence[str], env: Mapping[str, str]) -> list[Named]:
    found = [Named("projector", path) for path in PROJECTOR.values(args, env)[-1:] if path]
    found += [Named("draft", path) for path in DRAFT.values(args, env)[-1:] if path]
    for (word, value), following in zip(pairwise(args), (*args[2:], ""), strict=False):
        if ADAPTER.has(word) or CONTROL_VECTOR.has(word):
            role: Role = "adapter" if ADAPTER.has(word) else "control vector"
            for item in next(csv.reader(value.splitlines()), []):
                found.append(_scaled(role, item, following) if word.endswith("scaled") else Named(role, item, 1))
    return found


def _scaled(role: Role, item: str, following: str) -> Named:
    """Today's form is FILE:SCALE. Older builds take the scale as a second argument."""
    path, _, scale = item.rpartition(":")
    for name, number in ((path, scale), (item, following)):
        with suppress(ValueError):
            if name:
                return Named(role, name, float(number))
    return Named(role, item)
