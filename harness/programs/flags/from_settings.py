"""Turn settings into flags, as this binary's --help spells them. A flag that the binary lacks is an error."""

from collections.abc import Iterator

from harness.errors import StageError
from harness.llama_flags import FLAGS
from harness.programs.flags.help import Flags
from harness.schema.build import BENCH
from harness.schema.settings import PRIORITIES, RunSettings

ALL_LAYERS = "999"

# These need more than a flag and its value, or not every program has them.
_SET_ELSEWHERE = ("context", "gpu_layers", "flash_attention", "slots")


def setting_arguments(run: RunSettings, flags: Flags) -> Iterator[str]:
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
