"""The flags that a binary has, by its own --help, and settings turned into those flags and back."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from pydantic import ValidationError

from harness.errors import StageError
from harness.llama_flags import FLAGS, FLASH_ATTENTION, LOAD_MODE, flag_named
from harness.schema.build import BENCH, SERVER
from harness.schema.settings import PRIORITIES, SETTINGS, RunSettings

ALL_LAYERS = "999"

_LONG_FLAG = re.compile(r"--[a-z]")
# These need more than a flag and its value, or not every program has them.
_SET_ELSEWHERE = ("context", "gpu_layers", "flash_attention", "slots")
_LOAD_MODES = ("none", "mmap", "mlock", "mmap+mlock")


@dataclass(frozen=True)
class Flags:
    """Each flag that a program knows, with its entry in the help."""

    program: str
    entries: Mapping[str, str]

    @classmethod
    def parse(cls, program: str, help_text: str) -> "Flags":
        entries: dict[str, str] = {}
        for entry in re.split(r"\n(?= {0,2}-)", help_text):
            if names := re.match(r" {0,2}(?:--?\w[\w.-]*(?:,\s+| (?=--)))*--?\w[\w.-]*", entry):
                entries |= dict.fromkeys(names[0].replace(",", " ").split(), entry)
        return cls(program, entries)

    def __contains__(self, flag: str) -> bool:
        return flag in self.entries

    def need(self, *spellings: str) -> str:
        for flag in spellings:
            if flag in self:
                return flag
        raise StageError("usage", "run", f"this {self.program} has no {spellings[0]} option", "Use a newer llama.cpp.")

    def mentions(self, flag: str, text: str) -> bool:
        return text in self.entries.get(flag, "")

    def grouped(self, args: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
        """Each flag among `args` with its values. An unknown flag is a group too, so that no word is lost.

        llama.cpp reads underscores in flags as hyphens.
        """
        words = [flag if (flag := word.replace("_", "-")) in self else word for word in args]
        starts = [index for index, word in enumerate(words) if not index or word in self or _LONG_FLAG.match(word)]
        for start, end in pairwise([*starts, len(args)]):
            yield words[start], args[start + 1 : end]

    @property
    def has_chat_ui(self) -> bool:
        """Since December 2025 llama-cli is a chat program with a screen of its own."""
        return "--show-timings" in self

    @property
    def log_format(self) -> Literal["text", "json"]:
        """JSON lines go to stdout, so they help only where the reply does not."""
        return "json" if "--log-jsonl" in self and (self.has_chat_ui or self.program == SERVER) else "text"


def setting_arguments(run: RunSettings, flags: Flags) -> Iterator[str]:
    """Yield the settings as this binary's --help spells them. A flag that the binary lacks is an error."""
    separator = "/" if flags.program == BENCH else ","  # in llama-bench a comma starts a sweep
    values = dict(run) | {
        "devices": separator.join(run.devices) or None,
        "tensor_split": separator.join(f"{share:g}" for share in run.tensor_split) or None,
        "priority": run.priority and PRIORITIES[run.priority],
        "cpu_moe": ALL_LAYERS if run.cpu_moe == "all" else run.cpu_moe or None,
    }
    for flag in FLAGS:
        if flag.setting not in _SET_ELSEWHERE and (value := values.get(flag.setting or "")) is not None:
            yield from (flags.need(flag.name), str(int(value) if isinstance(value, bool) else value))
    yield from _flash_attention(run.flash_attention, flags) if run.flash_attention else ()
    yield from _loading(run.mmap, run.mlock, flags)


def slot_arguments(run: RunSettings, flags: Flags) -> Iterator[str]:
    if run.slots:
        yield from (flags.need("--parallel"), str(run.slots))
    if run.continuous_batching is not None:
        yield flags.need("--cont-batching" if run.continuous_batching else "--no-cont-batching")


def _flash_attention(value: str, flags: Flags) -> Iterator[str]:
    flag = flags.need("--flash-attn")
    if flags.mentions(flag, "auto"):
        yield from (flag, value)
    elif value == "auto":
        summary = f"this {flags.program} cannot choose flash attention by itself"
        raise StageError("usage", "run", summary, "Set run.flash_attention to on or off.")
    elif flags.mentions(flag, "<0|1>"):
        yield from (flag, str(int(value == "on")))
    elif value == "on":
        yield flag


def _loading(mmap: bool | None, mlock: bool | None, flags: Flags) -> Iterator[str]:
    if mmap is None and not mlock:
        return
    if "--load-mode" in flags:
        parts = [name for name, wanted in (("mmap", mmap is not False), ("mlock", mlock)) if wanted]
        yield from ("--load-mode", "+".join(parts) or "none")
        return
    if flags.mentions("--mmap", "<0|1>"):
        yield from ("--mmap", str(int(mmap is not False)))
    elif mmap is False:
        yield flags.need("--no-mmap")
    if mlock:
        yield flags.need("--mlock")


def flags_to_settings(run: RunSettings, flags: Flags) -> RunSettings:
    """Turn flags in `args` into the matching settings, so that they can be varied."""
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
