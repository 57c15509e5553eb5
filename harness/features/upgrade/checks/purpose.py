"""In which ways the user has made A and B differ, and what each can explain. That is no fault of B's."""

from collections.abc import Iterator
from typing import Literal

from harness.features.upgrade.checks.options import applying, are_alike, entry_of, given, spellings
from harness.llama_flags import KEPT_OUT, LOAD_MODE, OF_THE_SERVICE, VARIABLE, Flag, flag_named
from harness.schema.upgrade import Side

Purpose = Literal["model", "backend", "prompts", "numbers", "replies", "endpoints", "other"]
"""With the same binaries on both sides, any difference explains any change."""

_CHANGE_NO_RESULT = (
    *("threads", "batch_threads", "cpu_mask", "cpu_strict", "priority", "poll", "mmap", "mlock"),
    *("prompt", "tokens", "seed", "timeout"),
)
_BY_NAME: dict[Purpose, str] = {
    "prompts": "--chat-template* --*jinja --reasoning* --no-reasoning* --override-kv --*skip-chat-parsing",
    "numbers": "--rope-* --yarn-* --pooling --embd-normalize --swa-full --*kv-unified --fit* --cache-ram",
    "replies": "--*-penalty --repeat-* --dry-* --n-predict --samplers --ignore-eos",
    "endpoints": "--*slots --metrics --embedding* --rerank* --*cache-prompt",
}


def differences_on_purpose(a: Side, b: Side) -> Iterator[tuple[str, Purpose]]:
    for key in sorted(a.settings.keys() | b.settings.keys()):
        owner, other = (a, b) if key in a.settings else (b, a)
        if key.startswith(("-", VARIABLE)) or entry_of(key, owner):
            # An option that only one side knows replaces one of the other's.
            names = [flag for flag in spellings(key, owner) if entry_of(flag, other)]
            if names and _differs(names[0], a, b) and (purpose := _purpose_of(names)):
                yield key, purpose
        elif a.settings.get(key) != b.settings.get(key) and (key != "model" or a.model != b.model):
            yield from [(key, purpose)] if (purpose := _purpose_of([key])) else ()


def _differs(flag: str, a: Side, b: Side) -> bool:
    """To give B what was A's default makes no difference."""
    if any(side.options and set(spellings(flag, side)) & side.options.rejected.keys() for side in (a, b)):
        return False
    return not (are_alike(given(flag, a), given(flag, b)) or are_alike(applying(flag, a), applying(flag, b)))


def _purpose_of(names: list[str]) -> Purpose | None:
    key, row = names[0], next(filter(None, map(flag_named, names)), None)
    setting = (
        key.removeprefix("run.") if key.startswith("run.") else row and (row.setting or next(iter(row.means), None))
    )
    if setting in _CHANGE_NO_RESULT or any(flag.has(key) for flag in (KEPT_OUT, OF_THE_SERVICE, LOAD_MODE)):
        return None
    if key in ("model", "model.workload", "backend"):
        return "backend" if key == "backend" else "model"
    if key.isupper():  # the variable of a driver, of the loader or of ggml
        return None if key.startswith(("LD_", "DYLD_", "OMP_")) else "numbers"
    named = (purpose for purpose, flags in _BY_NAME.items() if any(map(Flag(flags, "tunes").has, names)))
    if key.startswith("server.") or (row and row.effect == "steers output"):
        return "replies"
    return next(named, "numbers" if row or not key.startswith("-") else "other")
