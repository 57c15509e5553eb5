"""Turn flags in `args` into the matching settings, so that they can be varied."""

from collections.abc import Iterator, Mapping, Sequence

from pydantic import ValidationError

from harness.llama_flags import FLASH_ATTENTION, LOAD_MODE, flag_named
from harness.programs.flags.help import Flags
from harness.schema.settings import SETTINGS, RunSettings

_LOAD_MODES = ("none", "mmap", "mlock", "mmap+mlock")


def flags_to_settings(run: RunSettings, flags: Flags) -> RunSettings:
    rest: list[str] = []
    for flag, values in flags.grouped(run.args):
        try:
            run = run.changed(changes := _changes(flag, values, flags))
        except ValidationError:
            changes = {}
        rest += () if changes else (flag, *values)
    return run.changed({"args": rest})


def warn_about_overridden_settings(run: RunSettings, section: str, args: Sequence[str], flags: Flags) -> Iterator[str]:
    """Describe each setting of the recipe that a flag in a section's `args` overrides."""
    after, unset = flags_to_settings(run.changed({"args": args}), flags), RunSettings()
    if LOAD_MODE.values(after.args):  # a mode that the settings have no name for
        after = after.changed({"mmap": None, "mlock": None})
    for name in SETTINGS:
        if getattr(run, name) not in (getattr(unset, name), getattr(after, name)):
            yield f"run.{name} is overridden by a flag in {section}.args."


def _changes(word: str, values: Sequence[str], flags: Flags) -> Mapping[str, object]:
    """A flag that this program would refuse stays as it was typed, so that the program does refuse it."""
    if word not in flags or (flag := flag_named(word)) is None or len(values) > 1:
        return {}
    if not values:
        return {} if flag is FLASH_ATTENTION and flags.mentions(word, "auto") else flag.means
    if flag is LOAD_MODE and values[0] in _LOAD_MODES:
        return {"mmap": "mmap" in values[0], "mlock": "mlock" in values[0]}
    return {flag.setting: values[0]} if flag.setting else {}
