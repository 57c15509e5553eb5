"""Ask a llama-server which of a recipe's flags and variables it rejects or ignores. No model is loaded."""

import re
from collections.abc import Collection, Iterator, Sequence

from harness.llama_flags import DOWNLOAD, KEPT_OUT, VARIABLE, as_flag
from harness.parsers.command_line import by_flag
from harness.processes.context import Context
from harness.programs.flags import Flags
from harness.schema.build import SERVER
from harness.schema.recipe import Recipe
from harness.schema.upgrade import Options
from harness.system import files

_IGNORED = re.compile(r"no effect|is ignored|be ignored|no longer necessary|does nothing", re.IGNORECASE)
_WITHDRAWN = re.compile(r"deprecated|obsolete", re.IGNORECASE)


def ask_options(context: Context) -> Options:
    flags, groups = context.flags_of(SERVER), by_flag(context.recipe.server_words)
    rejected = {as_flag(flag): "it is not in --help" for flag, *_ in groups if as_flag(flag) not in flags}
    # Parsing these would write to the service's files, or reach another host.
    safe = [
        each for each in groups if as_flag(each[0]) in flags and not (KEPT_OUT.has(each[0]) or DOWNLOAD.has(each[0]))
    ]
    is_taken, said = _parse(context, [word for each in safe for word in each])
    if not is_taken and _parse(context, ())[0]:
        tries = {as_flag(each[0]): _parse(context, each) for each in safe}
        rejected |= {flag: text.strip().partition("\n")[0][:300] for flag, (ok, text) in tries.items() if not ok}
        said = "\n".join(text for ok, text in tries.values() if ok)
    used = [flag for each in groups if (flag := as_flag(each[0])) not in rejected]
    ignored = dict(_ignored_flags(used, flags, said)) | dict(_unread_variables(context, flags))
    entries = {flag: " ".join(entry.split()) for flag, entry in flags.entries.items()}
    return Options(help=entries, rejected=rejected, ignored=ignored)


def _parse(context: Context, words: Sequence[str]) -> tuple[bool, str]:
    """llama.cpp acts on each flag as it reads it, and exits at --version. Only --log-disable flushes its log."""
    argv = [*context.binaries.command(SERVER), *words, "--log-disable", "--version"]
    done = context.box.run(argv, timeout=context.recipe.run.timeout)
    return done.ok, done.output


def _ignored_flags(used: Sequence[str], flags: Flags, said: str) -> Iterator[tuple[str, str]]:
    for flag in used:
        entry = " ".join(flags.entries[flag].split())
        names = [name for name, other in flags.entries.items() if other == flags.entries[flag]]
        lines = [line for line in said.splitlines() if set(names) & set(re.findall(r"[\w-]+", line))]
        if shown := next(filter(_IGNORED.search, [*lines, *[entry] * bool(_WITHDRAWN.search(entry))]), None):
            yield flag, shown[:300]


def _unread_variables(context: Context, flags: Flags) -> Iterator[tuple[str, str]]:
    """A program that reads a variable has its name in --help, or else somewhere in its files."""
    paths = [path for name in context.binaries.build.files if (path := context.binaries.path(name)).is_file()]
    listed = set(re.findall(r"\(env: (\w+)\)", "".join(flags.entries.values())))
    for name in context.recipe.run.env:
        if name.startswith(VARIABLE) and not {name, name.replace("_NO_", "_", 1)} & listed:
            yield name, "it is not in --help"
        elif not name.startswith(VARIABLE) and paths and not any(files.holds(path, name.encode()) for path in paths):
            yield name, "its name is in none of the binaries"


def without(recipe: Recipe, flags: Collection[str]) -> Recipe:
    def rest(words: Sequence[str]) -> tuple[str, ...]:
        return tuple(word for group in by_flag(words) if as_flag(group[0]) not in flags for word in group)

    server = recipe.server
    server = server and server.model_copy(update={"command": rest(server.command), "args": rest(server.args)})
    return recipe.with_run(args=rest(recipe.run.args)).model_copy(update={"server": server})
