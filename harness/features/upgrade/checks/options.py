"""A side's settings by option, whichever flag or variable gives each."""

import re
from contextlib import suppress

from harness.llama_flags import as_flag, default_in
from harness.schema.upgrade import Side

_SWITCHES = {"": "enabled", "on": "enabled", "true": "enabled", "off": "disabled", "false": "disabled"}


def variables_in(entry: str) -> set[str]:
    return set(re.findall(r"\(env: (\w+)\)", entry))


def _help_of(side: Side) -> dict[str, str]:
    return side.options.help if side.options else {}


def entry_of(name: str, side: Side) -> str | None:
    """Return the entry of --help for a flag or a variable."""
    entries = _help_of(side)
    return entries.get(name) or next((each for each in entries.values() if f"(env: {name})" in each), None)


def spellings(name: str, side: Side) -> list[str]:
    entry = entry_of(name, side)
    return [flag for flag, other in _help_of(side).items() if other == entry]


def default_of(flag: str, side: Side) -> str | None:
    return default_in(entry_of(flag, side) or "")


def given(flag: str, side: Side) -> str | None:
    """Return the value that a side's settings give an option. A flag wins over a variable."""
    entry = entry_of(flag, side)
    for name, value in reversed(side.settings.items()):
        if entry and (name.startswith("-") or name.isupper()) and entry_of(name, side) == entry:
            is_negative = not value and re.match(r"-?-no-|-n", as_flag(name)) and "--no-" in entry.partition("  ")[0]
            return "disabled" if is_negative else value
    return None


def applying(flag: str, side: Side) -> str | None:
    return value if (value := given(flag, side)) is not None else default_of(flag, side)


def are_alike(one: str | None, other: str | None) -> bool:
    with suppress(TypeError, ValueError):
        return float(one or "") == float(other or "")
    return (
        _SWITCHES.get(one, one) == _SWITCHES.get(other, other)
        if one is not None and other is not None
        else one == other
    )
