"""What a log shows of a run's settings, so that advice leaves out what is already so, or cannot be."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from harness.parsers.device_names import is_host
from harness.parsers.failure_rule import Rule, usage
from harness.parsers.log_facts import Load, Target
from harness.parsers.wording import Shown

Side = Literal["host", "device"]

_FORCED_OFF = usage(
    r"flash_attn .{0,80}forcing off|Flash Attention (?:was auto|not supported), set to disabled"
    r"|V cache was requested, but this requires",  # said only once `auto` has failed
    "",
    "",
)


def _signs(**patterns: str) -> dict[Rule, str]:
    return {usage(pattern, "", ""): setting for setting, pattern in patterns.items()}


ASKED_FOR = _signs(
    flash_attention=r"\x22(?:enabling flash attention|flash attention enabled but not supported)"
    r"|(?:FlashAttention|FLASH_ATTENTION):(?:true|Enabled)| (?:-fa|--flash-attn) (?:on\b|--)",
    small_cache=r"(?:KvCacheType:|KV_CACHE_TYPE:| (?:-ctv|--cache-type-v|--kv-cache-type) )i?q\d",
    prompt_cache=r" (?:-cram|--cache-ram) 0\b",
    projector_on_host=r" --no-mmproj-offload\b",
)
"""A command line, or Ollama's settings. They come before the load, and hold for the whole server."""
_IS_SO = ASKED_FOR | _signs(
    flash_attention=r"enabling flash_attn since|: Flash Attention (?:was auto, set to )?enabled",
    small_cache=r"MiB, V \((?:i?q\d|f8)|type_v = 'i?q\d|(?:V cache quantization|quantized V cache).* requires",
    prompt_cache=r"prompt cache (?:is )?disabled",
    checkpoints=r"context checkpoints disabled",
)
ROUTING = usage(r"srv +\w+: (?:starting .{0,20}router|instance name=)", "", "")
SIGNS = (_FORCED_OFF, ROUTING, *_IS_SO)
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
        "flash_attention": is_forced_off or load.shape.get("flash_attn") in ("1", "enabled", "auto"),
        "small_cache": is_forced_off,
        "prompt_cache": is_loading,
        "checkpoints": is_loading,
        "projector_on_host": is_host(run.projector[0].name) if run.projector else not run.has_projector,
    }
    moot = {name for name, is_so in is_moot.items() if is_so} | {_IS_SO[sign] for sign in signs if sign in _IS_SO}
    return Shown(frozenset(moot), f"the {side}'s memory" if side else "memory")
