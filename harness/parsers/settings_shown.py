"""What a log shows of a run's settings, so that advice leaves out what is already so, or cannot be."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from harness.parsers.device_names import is_host
from harness.parsers.failure_rule import Rule, usage
from harness.parsers.log_facts import Load, Target
from harness.parsers.wording import Shown

Side = Literal["host", "device"]

_FORCED_OFF = usage(
    r"flash_attn .{0,80}forcing off|Flash Attention (?:was auto|not supported), set to disabled", "", ""
)
_FLASH_IS_ON = usage(r"enabling flash_attn since", "", "")
OLLAMA_ASKS_FOR_FLASH = usage(r"\x22(?:enabling flash attention|flash attention enabled but not supported)", "", "")
"""It comes before the load, and holds for the whole server."""
_SMALL_CACHE = usage(r"MiB, V \((?:i?q\d|f8)|(?:V cache quantization|quantized V cache).* requires", "", "")
_NO_PROMPT_CACHE = usage(r"prompt cache (?:is )?disabled", "", "")
SIGNS = (_FORCED_OFF, _FLASH_IS_ON, OLLAMA_ASKS_FOR_FLASH, _SMALL_CACHE, _NO_PROMPT_CACHE)
"""Lines that show a setting, and are no failure."""


class Run(NamedTuple):
    """What has been read of the start that failed."""

    load: Load
    devices: Collection[str]
    projector: Sequence[Target]
    is_serving: bool
    has_projector: bool = False
    """A quiet log shows a projector, and not where it is."""


def shown_by(run: Run, signs: Collection[Rule], side: Side | None) -> Shown:
    """`side` is whose memory ran out, if a line says so."""
    load = run.load
    claimed = load.claim.value if load.claim else None
    on_device = any(buffer.bytes and not is_host(name) for name, buffer in load.weights.items())
    none_offloaded = claimed == 0 or (load.is_real and not on_device and not claimed)
    has_gpu = on_device or not all(map(is_host, run.devices))
    is_loading = bool(load.start or load.weights) and not run.is_serving
    side = side or ("host" if none_offloaded and not has_gpu else None)
    is_forced_off = _FORCED_OFF in signs
    is_moot = {
        "if_host": side != "host",
        "if_device": side == "host",
        "if_forced_off": not is_forced_off,
        "layers": none_offloaded,
        "more_layers": not (has_gpu and (none_offloaded or (claimed or 0) < (load.total or 0))),
        # `auto` has turned it on wherever it can run.
        "flash_attention": is_forced_off
        or _FLASH_IS_ON in signs
        or OLLAMA_ASKS_FOR_FLASH in signs
        or load.shape.get("flash_attn") in ("1", "enabled", "auto"),
        "small_cache": is_forced_off or _SMALL_CACHE in signs,
        "prompt_cache": is_loading or _NO_PROMPT_CACHE in signs,
        "checkpoints": is_loading,
        "projector_on_host": is_host(run.projector[0].name) if run.projector else not run.has_projector,
    }
    return Shown(
        frozenset(name for name, is_so in is_moot.items() if is_so), f"the {side}'s memory" if side else "memory"
    )
