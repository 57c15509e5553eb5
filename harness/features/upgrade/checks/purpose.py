"""In which ways the user has made A and B differ. Such a difference is no fault of B's."""

from collections.abc import Iterator
from typing import Literal

from harness.llama_flags import KEPT_OUT, LOAD_MODE, OF_THE_SERVICE, VARIABLE, flag_named
from harness.schema.upgrade import Side

Purpose = Literal["model", "backend", "tuning", "other"]

_CHANGE_NO_RESULT = (
    *("threads", "batch_threads", "cpu_mask", "cpu_strict", "priority", "poll", "mmap", "mlock"),
    *("prompt", "tokens", "seed", "timeout"),
)


def differences_on_purpose(a: Side, b: Side) -> Iterator[tuple[str, Purpose]]:
    old, new = _by_option(a, b), _by_option(b, a)
    for key in sorted(old.keys() | new.keys()):
        if old.get(key) != new.get(key) and (purpose := _purpose_of(key)) and (key != "model" or a.model != b.model):
            yield key, purpose


def _by_option(side: Side, other: Side) -> dict[str, str]:
    """Give a flag one spelling. One that only this side knows replaces one of the other side's, and is left out."""
    if not (side.options and other.options):
        return side.settings
    own, theirs = side.options.help, other.options.help
    found = {}
    for key, value in side.settings.items():
        names = sorted(
            flag for flag in theirs if key in own and own.get(flag) == own[key] and flag not in other.options.rejected
        )
        if names or not key.startswith("-"):
            found[names[0] if names else key] = value
    return found


def _purpose_of(key: str) -> Purpose | None:
    row = flag_named(key)
    setting = (
        key.removeprefix("run.") if key.startswith("run.") else row and (row.setting or next(iter(row.means), None))
    )
    if setting in _CHANGE_NO_RESULT or any(flag.has(key) for flag in (KEPT_OUT, OF_THE_SERVICE, LOAD_MODE)):
        return None
    if key in ("model", "backend"):
        return "model" if key == "model" else "backend"
    if key.isupper() and not key.startswith(VARIABLE):  # the variable of a driver, of the loader or of ggml
        return None if key.startswith(("LD_", "DYLD_", "OMP_")) else "tuning"
    return "tuning" if setting or (row and row.effect in ("places", "moves tensors", "sizes", "tunes")) else "other"
