"""llama-server's command line as it is deployed: typed in a shell, or pasted from a systemd unit."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from pathlib import PurePath
from typing import NamedTuple

from harness.backends import BACKENDS
from harness.llama_flags import DOWNLOAD, KEPT_OUT, OF_THE_SERVICE, ROUTER, Flag, as_flag, has_effect
from harness.schema.build import APP, SERVER
from harness.schema.recipe import Recipe

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_FLAG = re.compile(r"--?[a-zA-Z][\w.-]*")
_OF_THE_SHELL = re.compile(r"[12&]?>.*|\||&")
_COMMENT = re.compile(r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*")|(?<=\s)#.*""")
_UNIT_KEY = re.compile(
    r"^[ \t]*(ExecStart|Environment|EnvironmentFile|WorkingDirectory)[ \t]*=[ \t]*(.*)", re.MULTILINE
)
_VARIABLE = re.compile(r"""\\.|'[^']*'|\$\$|\$(?:(\w+)|\{(\w+)\})""")
_OF_LLAMA_CPP = ("LLAMA_", "GGML_", "MTMD_", "LD_", "OMP_")
_OF_DRIVERS = {name for backend in BACKENDS.values() for name in backend.driver_variables}


class CommandLine(NamedTuple):
    words: tuple[str, ...]
    """The program, and then its arguments."""
    env: dict[str, str]
    folder: str = "."
    """Where its relative paths start."""


def read_text(text: str, variables: Mapping[str, str], read: Callable[[str], str]) -> CommandLine:
    """`variables` give the value of $NAME, and `read` the text of an EnvironmentFile. Raises `ValueError`."""
    text = re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text.replace("\r\n", "\n"))
    text = re.sub(r"\\[ \t]*(\n|\Z)|(?<=\s)\\(?=\s)", " ", text)  # YAML may have folded the line end into a space
    keys = _UNIT_KEY.findall(text)
    last = dict(keys)
    env = _assigned([word for key, value in keys if key == "Environment" for word in shlex.split(value)])
    rows = (row.strip() for key, name in keys if key == "EnvironmentFile" for row in read(name.strip()).splitlines())
    filed = {name: value.strip("'\"") for name, value in _assigned(list(rows)).items()}
    # Such a file often holds the passwords of other programs too.
    env |= {name: value for name, value in filed.items() if name.startswith(_OF_LLAMA_CPP) or name in _OF_DRIVERS}
    line = last["ExecStart"].lstrip("-+!") if "ExecStart" in last else _COMMENT.sub(r"\1", text)
    line = _expanded(line.replace("%h/", "${HOME}/"), {**variables, **env, **filed})
    words = takewhile(lambda word: not _OF_THE_SHELL.fullmatch(word), shlex.split(line))
    return read_words(list(words), env)._replace(folder=last.get("WorkingDirectory", ".").strip())


def _expanded(line: str, variables: Mapping[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        if (name := found[1] or found[2]) and name not in variables:
            raise ValueError(f"uses ${name}, which is not set; set it, or write its value")
        return variables[name] if name else "$" if found[0] == "$$" else found[0]

    return _VARIABLE.sub(value, line)


def _assigned(words: Sequence[str]) -> dict[str, str]:
    return {found[1]: found[2] for found in map(_ASSIGNMENT.fullmatch, words) if found}


def read_words(words: Sequence[str], env: Mapping[str, str] = {}) -> CommandLine:
    """The variables that the harness must see as flags, such as LLAMA_ARG_MODEL, become flags."""
    before = list(takewhile(lambda word: _ASSIGNMENT.fullmatch(word) or _name(word) in ("env", "exec", "nohup"), words))
    program, *args = words[len(before) :] or [""]
    if _name(program) == APP and args[:1] == ["serve"]:
        program, args = SERVER, args[1:]
    if _name(program) != SERVER:
        raise ValueError(f"must start with {SERVER}; leave out what starts it, such as docker, sudo or numactl")
    env = {**env, **_assigned(before)}
    owned = {name: value for name, value in env.items() if has_effect(name, "reserved", "secret")}
    flags = [word for name, value in owned.items() for word in (as_flag(name), value)]
    return CommandLine((program, *flags, *args), {name: env[name] for name in env if name not in owned})


def _name(word: str) -> str:
    return PurePath(word).name


def parted(args: Sequence[str], *flags: Flag) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the words of these flags, with their values, and all other words."""
    marks = list(_belong(args, flags))
    chosen, rest = (
        tuple(word for word, mark in zip(args, marks, strict=True) if mark is side) for side in (True, False)
    )
    return chosen, rest


def _belong(args: Sequence[str], flags: Sequence[Flag]) -> Iterator[bool]:
    follows = False
    for word in args:
        is_flag = any(flag.has(word) for flag in flags)
        yield is_flag or (follows and not re.match(r"--?[a-zA-Z]", word))
        follows = is_flag


def by_flag(args: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each flag with its values. Unlike a program's --help, this also knows a flag that the program lacks."""
    starts = [index for index, word in enumerate(args) if not index or _FLAG.fullmatch(word)]
    return [tuple(args[start:end]) for start, end in pairwise((*starts, len(args)))]


def is_router(recipe: Recipe) -> bool:
    return bool(recipe.server and ROUTER.values(recipe.server.command))


def as_started(recipe: Recipe) -> Recipe:
    """Return the recipe with its command line's settings in `run.args`, where every step and check looks for them.

    What is left in `server.command` says how the server is reached. A router's models get recipes of their own.
    """
    if not (recipe.server and len(line := recipe.server.command) > 1):
        return recipe
    if is_router(recipe):
        return recipe.model_copy(update={"server": None})
    service, settings = parted(line[1:], DOWNLOAD, KEPT_OUT, OF_THE_SERVICE)
    layers = "auto" if recipe.run.gpu_layers == "all" else recipe.run.gpu_layers
    server = recipe.server.model_copy(update={"command": (line[0], *service)})
    return recipe.with_run(args=(*settings, *recipe.run.args), gpu_layers=layers).model_copy(update={"server": server})
