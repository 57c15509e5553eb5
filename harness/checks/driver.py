"""The first witness: what the system says the process holds, against what the log says it put on devices."""

from harness.backends import BACKENDS
from harness.checks.outcome import Outcome, confirmed, contradicted, unavailable
from harness.schema.observation import DriverReading
from harness.schema.results import Offload

NAME = "driver"

_ROUNDING = 0.98
_ON_THE_CARD = ("vram", "local")
_HINT = "Trust the driver over the log: check for a remote, emulated or oversubscribed device, and the build's origin."


def judge_driver(reading: DriverReading | None, offload: Offload) -> Outcome:
    if reading is None or offload.placement == "unknown":
        return unavailable(NAME, "there was no loaded model to examine")
    if reading.nodes is None:
        return unavailable(NAME, "this system does not tell what a process holds on a GPU")
    if offload.placement == "none":
        if reading.nodes:
            return unavailable(NAME, "a GPU is open, and the driver cannot tell weights from other buffers")
        return confirmed(NAME, "no GPU device node is open")
    weights = sum(device.weight_bytes for device in offload.devices if not device.software)
    if all(device.software for device in offload.devices):
        return unavailable(NAME, "a software device has no GPU driver to ask")
    claim = f"the {offload.source} puts {_mib(weights)} of weights on devices"
    if not reading.nodes:
        return contradicted(NAME, "placement", f"{claim}, but the process has no GPU open", _HINT, offload.evidence)
    uses_drm = (backend := BACKENDS.get(offload.backend or "")) is None or backend.has_drm_figures
    figures = {f"DRM {name}": size for name, size in reading.drm_bytes.items() if uses_drm}
    figures |= {} if reading.nvidia_bytes is None else {"NVML": reading.nvidia_bytes}
    held = ", ".join(f"{_mib(size)} by {name}" for name, size in figures.items() if size) or "nothing"
    if sum(figures.values()) >= weights * _ROUNDING:
        doubt = _doubt(reading, offload, weights)
        found = f"{claim}, and the process holds {held}"
        return unavailable(NAME, f"{found}, but {doubt}") if doubt else confirmed(NAME, found)
    if reading.gaps or not figures:
        return unavailable(NAME, "; ".join(reading.gaps) or f"no figures are published for {', '.join(reading.nodes)}")
    return contradicted(NAME, "placement", f"{claim}, but the process holds {held}", _HINT, offload.evidence)


def _doubt(reading: DriverReading, offload: Offload, weights: int) -> str | None:
    """Why enough memory may still not be where the log puts it."""
    if reading.gpus is not None and reading.gpus < sum(not device.software for device in offload.devices):
        return "on fewer GPUs than hold weights, as with MIG or emulated devices"
    on_cards = [size for region, size in reading.drm_bytes.items() if region.startswith(_ON_THE_CARD)]
    if on_cards and sum(on_cards) + (reading.nvidia_bytes or 0) < weights * _ROUNDING:
        return "much of it in system memory, as an integrated GPU does, and a card that is too full"
    return None


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
