"""Update renamed flags to the spelling that this binary accepts."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.programs.flags.from_settings import loading
from harness.programs.flags.help import Flags
from harness.schema.run_settings import RunSettings

_LOADING = {"--mlock": ("mlock", True), "--no-mmap": ("mmap", False), "--mmap": ("mmap", True)}
_SWITCH_VALUES = {"on", "off", "auto", "enabled", "disabled", "true", "false", "1", "0", "-1"}


class UpdatedFlags(NamedTuple):
    args: list[str]
    notices: list[str]


def update_renamed_flags(args: Sequence[str], flags: Flags) -> UpdatedFlags:
    words: list[str] = []
    changes, modes = [], []
    for word, following in zip(args, [*args[1:], ""], strict=False):
        flag = word.replace("_", "-")
        if flag == "--n-parallel" and flag not in flags:
            words.append("--parallel")
            changes.append((flag, "--parallel"))
        elif flag in ("-fa", "--flash-attn") and flags.mentions(flag, "auto") and following not in _SWITCH_VALUES:
            words += [flag, "on"]
            changes.append((f"A bare {flag}", f"{flag} on"))
        elif _is_old_loading(flag, flags):
            modes.append(flag)
        else:
            words.append(word)
    if modes:
        words += (mode := list(loading("--no-mmap" not in modes, "--mlock" in modes, flags)))
        changes.append((" with ".join(modes), " ".join(mode)))
    return UpdatedFlags(words, [f"{old} is outdated, and is now spelt `{new}`." for old, new in changes])


def up_to_date(run: RunSettings, args: Sequence[str], flags: Flags) -> RunSettings:
    """Return `run` with `args` updated. Old loading flags become settings, because one flag has replaced them."""
    old = [word for word in args if _is_old_loading(word.replace("_", "-"), flags)]
    rest = update_renamed_flags([word for word in args if word not in old], flags).args
    return run.changed({**dict(_LOADING[word.replace("_", "-")] for word in old), "args": rest})


def _is_old_loading(flag: str, flags: Flags) -> bool:
    return flag in _LOADING and flag not in flags and "--load-mode" in flags
