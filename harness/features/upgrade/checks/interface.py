"""Changes in how a server is started and called: its flags, its defaults and its API."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from harness.features.server.checks.tools import LACKS
from harness.features.upgrade.checks.options import (
    applying,
    are_alike,
    default_of,
    entry_of,
    given,
    spellings,
    variables_in,
)
from harness.llama_flags import VARIABLE, as_flag, flag_named
from harness.parsers.server_answers import NOT_OFFERED
from harness.schema.upgrade import Answers, Change, Shape, Side

_SEEN_IN_HELP = {
    "--host": "address",
    "--port": "port",
    "--api-prefix": "path prefix",
    "--jinja": "use of Jinja templates",
    "--reasoning": "use of reasoning",
    "--reasoning-budget": "reasoning budget",
}
_PARAMS = "default_generation_settings.params."
SIZES = {"default_generation_settings.n_ctx": "--ctx-size", "total_slots": "--parallel"}
SAMPLING = {
    "model_alias": "--alias",
    "reasoning_format": "--reasoning-format",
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
_OF_THE_REPLY = re.compile(
    r"\b(tool_calls|reasoning_content|draft_n\w*)\b|\b(output|content)\[\]|\.content$|bytes\[\]$"
)
_OF_CLIENTS = "Check whether your clients rely on it."


def flag_changes(a: Side, b: Side) -> Iterator[Change]:
    assert a.options and b.options  # noqa: PT018
    old, new = a.options, b.options
    for name, why in sorted(new.rejected.items()):
        if b.has_line or name not in old.rejected:  # run.args may have a flag of llama-cli's
            hint = f"{_spelling(name, a, b)} --set-b 'server.command=...' tries a corrected line."
            yield Change(name=f"flags.{name}", summary=f"B rejects {name}: {why}", blocks=True, hint=hint)
    for name, why in sorted(new.ignored.items()):
        # Any other variable may be for a driver, or for the other backend.
        was_read = name in a.settings and a.settings.get("backend") == b.settings.get("backend")
        if name not in old.ignored and (was_read or name.startswith(("-", VARIABLE))):
            yield Change(
                name=f"flags.{name}", summary=f"B ignores {name}: {why}", blocks=True, hint=_spelling(name, a, b)
            )
    for name, verb, ours, theirs in (("gone", "are gone", old, new), ("new", "are new", new, old)):
        if flags := [flag for flag in ours.help if flag.startswith("--") and flag not in theirs.help]:
            yield Change(name=f"flags.{name}", summary=f"{len(flags)} flags {verb}: {', '.join(flags)}")


def _spelling(name: str, a: Side, b: Side) -> str:
    """The same option keeps another of its spellings, or its variable."""
    if (row := flag_named(name)) and row.advice and row.effect != "reserved":
        return row.advice
    long = [flag for flag in (b.options.help if b.options else ()) if flag.startswith("--")]
    others = (
        *spellings(name, a),
        *variables_in(entry_of(name, a) or ""),
        *get_close_matches(as_flag(name), long, 1, 0.8),
    )
    entry = next(filter(None, (entry_of(each, b) for each in others)), None)
    return f"B's --help has: {entry:.300}." if entry else "B has nothing like it. Leave it out."


def help_changes(a: Side, b: Side) -> Iterator[Change]:
    assert a.options
    of_props = {*SIZES.values(), *SAMPLING.values()}
    # One name for each option: the one that is known here, or else its longest.
    ranked = sorted(a.options.help, key=lambda flag: (flag in _SEEN_IN_HELP or flag in of_props, len(flag)))
    for flag in {a.options.help[flag]: flag for flag in ranked}.values():
        is_seen, is_given = flag in _SEEN_IN_HELP, given(flag, b) is not None
        old, new = ((applying if is_seen else default_of)(flag, side) for side in (a, b))
        if None in (old, new) or are_alike(old, new) or flag in of_props or (is_given and not is_seen):
            continue
        what = f"the {'' if is_given else 'default '}{_SEEN_IN_HELP.get(flag, f'of {flag}')}"
        switch = {"enabled": flag, "disabled": f"--no-{flag[2:]}"}.get(old or "", f"{flag} {old}")
        yield Change(
            name=f"defaults.{flag.lstrip('-')}",
            summary=f"{what} is {new or 'empty'}, and was {old or 'empty'}",
            blocks=is_seen and b.has_line and not is_given,
            hint=f"To keep it, add {switch} to the command line.",
        )


def props_changes(flags: Mapping[str, str], a: Side, b: Side) -> Iterator[Change]:
    """/props has the values that apply, so it also shows a flag that has lost its effect."""
    for key, flag in flags.items():
        old, new = ((side.answers or Answers()).props.get(key) for side in (a, b))
        before, asked = given(flag, a), given(flag, b)
        if old is None or new is None or old == new or (key == "model_alias" and asked is None):
            continue
        # A context that is fitted to the free memory varies a little. More of it, or more slots, harm no client.
        is_harmless = flags is SIZES and asked is None and float(new) > 0.9 * float(old)
        is_ignored = asked is not None and are_alike(before, asked) and not are_alike(asked, new)
        yield Change(
            name=f"defaults.{flag.lstrip('-')}",
            summary=f"{key.rpartition('.')[2]} is {new}, and was {old}{f', although {flag} is given' * is_ignored}",
            blocks=is_ignored or (b.has_line and asked is None and not is_harmless),
            hint=f"B may ignore {flag}." if is_ignored else f"To keep it, add {flag} {old} to the command line.",
        )


def check_changes(a: Side, b: Side) -> Iterator[Change]:
    before = {each.name: each.status for each in a.checks}
    for check in (each for each in b.checks if each.name.startswith("server.")):
        was = before.get(check.name)
        if check.status in ("fail", "inconclusive") or (check.status == "unavailable" and was == "pass"):
            blocks = was != check.status and (check.status == "fail" or check.detail in LACKS)
            summary = f"{check.name} is {check.status} on B, and {was or 'was not reached'} on A: {check.detail}"
            yield Change(
                name=f"api.{check.name}", summary=summary, blocks=blocks, hint="B's own record has the evidence."
            )


def _answered(a: Side, b: Side) -> Iterator[tuple[str, Shape, Shape | None]]:
    assert a.answers and b.answers  # noqa: PT018
    for name, old in a.answers.shapes.items() if not b.answers.error else ():
        if old.status == 200 or name.endswith("+mistake"):
            yield name, old, b.answers.shapes.get(name)


def endpoint_changes(a: Side, b: Side) -> Iterator[Change]:
    for name, old, new in _answered(a, b):
        if new is None or (new.status != old.status and new.status in NOT_OFFERED):
            yield Change(name=f"api.{name}", summary=f"B does not offer {name}", blocks=True, hint=_OF_CLIENTS)


def answer_changes(a: Side, b: Side) -> Iterator[Change]:
    assert a.answers and b.answers  # noqa: PT018
    if (error := b.answers.error) and not a.answers.error:
        yield Change(name="api.server", summary=f"B's server stops answering: {error}", blocks=True, hint="Read b.log.")
    for name, old, new in _answered(a, b):
        if new and new.status == old.status:
            yield from _shape_changes(name, old, new)
        elif new and new.status not in NOT_OFFERED:
            summary = f"{name} gets HTTP {new.status}, and got {old.status}"
            yield Change(name=f"api.{name}", summary=summary, blocks=True, hint="Read b.log.")


def _shape_changes(request: str, old: Shape, new: Shape) -> Iterator[Change]:
    for path, kind in old.fields.items():
        now, parent = new.fields.get(path), path[:-2] if path.endswith("[]") else path.rpartition(".")[0]
        is_lost = now is None and (not path or new.fields.get(parent) in ("an object", "a list"))
        if is_lost or (now and kind not in (now, "null")):
            what = path or "its JSON"
            summary = f"{request} has lost {what}" if is_lost else f"in {request}, {what} is {now}, and was {kind}"
            may_vary = now in (None, "null") and _OF_THE_REPLY.search(path)
            name = f"api.{request}.{path.replace('[]', '')}".rstrip(".")
            yield Change(name=name, summary=summary, blocks=not may_vary, hint=_OF_CLIENTS)
