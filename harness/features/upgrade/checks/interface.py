"""Changes in how a server is started and called: its flags, its defaults and its API."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

from harness.llama_flags import Flag, as_flag, flag_named
from harness.schema.upgrade import Answers, Change, Options, Shape, Side

_DEFAULT = re.compile(r"default: ?('[^']*'|[^\s,)]*)")
_SEEN_IN_HELP = {
    "--host": "address",
    "--port": "port",
    "--api-prefix": "path prefix",
    "--jinja": "use of Jinja templates",
    "--reasoning-format": "reasoning format",
    "--reasoning": "use of reasoning",
    "--reasoning-budget": "reasoning budget",
}
_PARAMS = "default_generation_settings.params."
_SEEN_IN_PROPS = {
    "default_generation_settings.n_ctx": "--ctx-size",
    "model_alias": "--alias",
    "total_slots": "--parallel",
    f"{_PARAMS}n_predict": "--n-predict",
    f"{_PARAMS}temperature": "--temp",
    **{
        f"{_PARAMS}{name}": f"--{name.replace('_', '-')}"
        for name in (
            *("top_k", "top_p", "min_p", "typical_p", "top_n_sigma", "dynatemp_range", "xtc_probability", "mirostat"),
            *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty", "dry_multiplier", "seed"),
        )
    },
}
# Whether an answer has these depends on what the model says.
_OF_THE_REPLY = re.compile(r"\b(tool_calls|reasoning_content|draft_n\w*)\b|\b(output|content)\[\]")


def flag_changes(a: Side, b: Side) -> Iterator[Change]:
    assert a.options and b.options  # noqa: PT018
    old, new = a.options, b.options
    for verb, found in (("rejects", new.rejected), ("ignores", new.ignored)):
        for name in sorted(found.keys() - (old.ignored.keys() if verb == "ignores" else set())):
            summary = f"B {verb} {name}: {found[name]}"
            yield Change(name=f"flags.{name}", summary=summary, blocks=True, hint=_spelling(name, old, new))
    for name, verb, ours, theirs in (("gone", "are gone", old, new), ("new", "are new", new, old)):
        if flags := [flag for flag in ours.help if flag.startswith("--") and flag not in theirs.help]:
            yield Change(name=f"flags.{name}", summary=f"{len(flags)} flags {verb}: {', '.join(flags)}")


def _spelling(name: str, old: Options, new: Options) -> str:
    if (row := flag_named(name)) and row.advice and row.effect != "reserved":
        return row.advice
    entry = old.help.get(name) or next((each for each in old.help.values() if f"(env: {name})" in each), None)
    # The same option keeps another of its spellings, or its variable.
    same = [
        flag
        for flag in new.help
        if entry and (old.help.get(flag) == entry or _variables(entry) & _variables(new.help[flag]))
    ]
    near = same or get_close_matches(as_flag(name), new.help, 1, 0.8)
    return f"B's --help has: {new.help[near[0]]:.300}" if near else "B has nothing like it. Leave it out."


def _variables(entry: str) -> set[str]:
    return set(re.findall(r"\(env: (\w+)\)", entry))


def is_set(flag: str, side: Side) -> bool:
    """Whether a side's settings have the flag, in any of its spellings, or its variable."""
    known = side.options.help if side.options else {}
    entry = known.get(flag, "")
    names = {flag, *(other for other in known if known[other] == entry), *_variables(entry)}
    return any(Flag(" ".join(map(as_flag, names)), "tunes").has(name) for name in side.settings)


def help_changes(a: Side, b: Side) -> Iterator[Change]:
    assert a.options and b.options  # noqa: PT018
    listed = {*_SEEN_IN_PROPS.values()}
    # One name for each option: the one that is known here, or else its longest.
    names = {
        entry: flag
        for flag, entry in sorted(
            a.options.help.items(), key=lambda each: (each[0] in (*_SEEN_IN_HELP, *listed), len(each[0]))
        )
    }
    for entry, flag in names.items():
        old, new = (_default(each) for each in (entry, b.options.help.get(flag, "")))
        if None not in (old, new) and old != new and flag not in listed:
            blocks = flag in _SEEN_IN_HELP and b.has_line and not is_set(flag, b) and not is_set(flag, a)
            summary = (
                f"the default {_SEEN_IN_HELP.get(flag, f'of {flag}')} is {new or 'empty'}, and was {old or 'empty'}"
            )
            hint = (
                f"To keep it, add {flag} {old} to the command line."
                if flag != "--jinja"
                else "Add --jinja or --no-jinja."
            )
            yield Change(name=f"defaults.{flag.lstrip('-')}", summary=summary, blocks=blocks, hint=hint)


def _default(entry: str) -> str | None:
    found = _DEFAULT.search(entry)
    return found[1].strip("'") if found else None


def props_changes(a: Side, b: Side) -> Iterator[Change]:
    """/props has the values that apply, so it also shows a flag that has lost its effect."""
    for key, flag in _SEEN_IN_PROPS.items():
        old, new = ((side.answers or Answers()).props.get(key) for side in (a, b))
        if old is None or new is None or old == new or (key == "model_alias" and not is_set(flag, b)):
            continue
        is_given, hint = is_set(flag, b), f"To keep it, add {flag} {old} to the command line."
        # A context that is fitted to the free memory varies a little. More of it, or more slots, harm no client.
        is_harmless = flag in ("--ctx-size", "--parallel") and not is_given and float(new) > 0.9 * float(old)
        summary = f"{key.rpartition('.')[2]} is {new}, and was {old}{f', although {flag} is given' * is_given}"
        blocks, hint = (b.has_line or is_given) and not is_harmless, f"B may ignore {flag}." if is_given else hint
        yield Change(name=f"defaults.{flag.lstrip('-')}", summary=summary, blocks=blocks, hint=hint)


def api_changes(a: Side, b: Side) -> Iterator[Change]:
    assert a.answers and b.answers  # noqa: PT018
    if b.answers.error and not a.answers.error:
        yield Change(
            name="api.server", summary=f"B's server stops answering: {b.answers.error}", blocks=True, hint="Read b.log."
        )
    yield from _check_changes(a, b)
    for name, old in a.answers.shapes.items():
        if (new := b.answers.shapes.get(name)) and (old.status == 200 or name.endswith("+mistake")):
            yield from _shape_changes(name, old, new)


def _check_changes(a: Side, b: Side) -> Iterator[Change]:
    before = {each.name: each.status for each in a.checks}
    for check in (each for each in b.checks if each.name.startswith("server.")):
        was = before.get(check.name)
        if check.status in ("fail", "inconclusive") or (check.status == "unavailable" and was == "pass"):
            is_new = was != check.status and (check.status != "unavailable" or "has no tools" in check.detail)
            summary = f"{check.name} is {check.status} on B, and {was or 'was not reached'} on A: {check.detail}"
            yield Change(
                name=f"api.{check.name}", summary=summary, blocks=is_new, hint="B's own record has the evidence."
            )


def _shape_changes(request: str, old: Shape, new: Shape) -> Iterator[Change]:
    hint = "Check whether your clients rely on it."
    if old.status != new.status:
        summary = f"{request} gets HTTP {new.status}, and got {old.status}"
        yield Change(name=f"api.{request}", summary=summary, blocks=True, hint=hint)
        return
    for path, kind in old.fields.items():
        now, parent = new.fields.get(path), re.sub(r"(^|\.)[^.]*$", "", path)
        is_lost = now is None and parent in new.fields and not path.endswith("[]")
        if is_lost or (now and kind not in (now, "null")):
            summary = (
                f"{request} has lost {path}"
                if is_lost
                else f"in {request}, {path or 'the answer'} is {now}, and was {kind}"
            )
            may_vary = _OF_THE_REPLY.search(path) or (path.endswith(".content") and now in (None, "null"))
            blocks = not may_vary or not (is_lost or now == "null")
            yield Change(name=f"api.{request}.{path.replace('[]', '')}", summary=summary, blocks=blocks, hint=hint)
