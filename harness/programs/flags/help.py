"""The flags that a binary has, by its own --help."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from harness.errors import StageError
from harness.schema.build import SERVER

_LONG_FLAG = re.compile(r"--[a-z]")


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
