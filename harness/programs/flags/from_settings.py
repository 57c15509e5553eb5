"""Turn settings into flags, as this binary's --help spells them. A flag that the binary lacks is an error."""

from collections.abc import Iterator

from harness.errors import StageError
from harness.programs.flags.help import Flags
from harness.schema.run_settings import PRIORITIES, RunSettings

ALL_LAYERS = "999"

PLAIN = {
    "threads": "--threads",
    "batch_threads": "--threads-batch",
    "batch": "--batch-size",
    "micro_batch": "--ubatch-size",
    "cache_type_k": "--cache-type-k",
    "cache_type_v": "--cache-type-v",
    "cpu_mask": "--cpu-mask",
    "cpu_strict": "--cpu-strict",
    "poll": "--poll",
}
"""The settings whose value follows their flag as it is."""


def setting_arguments(run: RunSettings, flags: Flags) -> Iterator[str]:
    # In llama-bench a comma starts a sweep.
    separator = "/" if flags.program == "llama-bench" else ","
    for name, flag in PLAIN.items():
        if (value := getattr(run, name)) is not None:
            yield from (flags.need(flag), str(int(value) if isinstance(value, bool) else value))
    if run.devices:
        yield from (flags.need("--device"), separator.join(run.devices))
    if run.tensor_split:
        yield from (flags.need("--tensor-split"), separator.join(f"{share:g}" for share in run.tensor_split))
    if run.priority:
        yield from (flags.need("--prio"), str(PRIORITIES[run.priority]))
    if run.cpu_moe:
        yield from (flags.need("--n-cpu-moe"), ALL_LAYERS if run.cpu_moe == "all" else str(run.cpu_moe))
    yield from _flash_attention(run.flash_attention, flags) if run.flash_attention else ()
    yield from loading(run.mmap, run.mlock, flags)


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


def loading(mmap: bool | None, mlock: bool | None, flags: Flags) -> Iterator[str]:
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
