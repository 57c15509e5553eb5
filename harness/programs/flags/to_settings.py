"""Turn flags in `args` into the matching settings, so that they can be varied."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from harness.programs.flags.from_settings import PLAIN
from harness.programs.flags.help import Flags
from harness.programs.flags.renamed import up_to_date
from harness.schema.run_settings import SETTINGS, RunSettings

_WITH_A_VALUE = {
    **{flag: name for name, flag in PLAIN.items()},
    "--ctx-size": "context",
    "--n-gpu-layers": "gpu_layers",
    "--device": "devices",
    "--tensor-split": "tensor_split",
    "--n-cpu-moe": "cpu_moe",
    "--flash-attn": "flash_attention",
    "--prio": "priority",
    "--parallel": "slots",
}
_AS_A_WHOLE: dict[str, dict[str, Any]] = {
    "--cpu-moe": {"cpu_moe": "all"},
    "--flash-attn": {"flash_attention": "on"},
    "-fa": {"flash_attention": "on"},
    "--no-mmap": {"mmap": False},
    "--mlock": {"mlock": True},
    "-cmoe": {"cpu_moe": "all"},
    **{flag: {"continuous_batching": True} for flag in ("-cb", "--cont-batching")},
    **{flag: {"continuous_batching": False} for flag in ("-nocb", "--no-cont-batching")},
}
_LOAD_FLAGS = ("-lm", "--load-mode")
_LOAD_MODES = ("none", "mmap", "mlock", "mmap+mlock")


def flags_to_settings(run: RunSettings, flags: Flags) -> RunSettings:
    rest: list[str] = []
    run = up_to_date(run, run.args, flags)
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
    if set(_LOAD_FLAGS) & set(after.args):  # a mode that the settings have no name for
        after = after.changed({"mmap": None, "mlock": None})
    for name in SETTINGS:
        if getattr(run, name) not in (getattr(unset, name), getattr(after, name)):
            yield f"run.{name} is overridden by a flag in {section}.args."


def _changes(flag: str, values: Sequence[str], flags: Flags) -> dict[str, Any]:
    if flag not in flags:
        return {}
    if len(values) != 1:
        return {} if values else _AS_A_WHOLE.get(flag, {})
    if flag in _LOAD_FLAGS and values[0] in _LOAD_MODES:
        return {"mmap": "mmap" in values[0], "mlock": "mlock" in values[0]}
    return {name: values[0] for known, name in _WITH_A_VALUE.items() if flags.entries.get(known) == flags.entries[flag]}
