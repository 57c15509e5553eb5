"""The GPUs that the system's drivers know of."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from harness.schema.host import Gpu
from harness.system.facts import ask
from harness.system.files import read_fact

_BUSY = "class/drm/renderD*/device/gpu_busy_percent"
_PCI_VENDORS = {"0x1002": "AMD", "0x8086": "Intel", "0x10de": "NVIDIA"}


def find_gpus(sysfs: Path = Path("/sys")) -> tuple[Gpu, ...]:
    if platform.system() == "Darwin":
        on_chip = platform.machine() == "arm64"
        return (Gpu(vendor="Apple", name="Apple silicon GPU", driver="Metal"),) if on_chip else ()
    nvidia, others = ask(_nvidia_gpus, ()), ask(lambda: list(_drm_gpus(sysfs)), ())
    return (*nvidia, *(gpu for gpu in others if not (nvidia and gpu.vendor == "NVIDIA")))


@contextmanager
def nvml() -> Iterator[Any]:
    """NVIDIA's management library, started. Raises `pynvml.NVMLError` where there is no driver."""
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        ask(pynvml.nvmlShutdown, None)


def utilisation(sysfs: Path = Path("/sys")) -> int | None:
    """The percentage of the busiest GPU, whoever is using it. NVIDIA's and AMD's drivers give one."""
    figures = [int(text) for path in sysfs.glob(_BUSY) if (text := read_fact(path)).isdigit()]
    return max([*figures, *ask(_nvidia_utilisation, ())], default=None)


def _nvidia_utilisation() -> list[int]:
    with nvml() as library:
        return [library.nvmlDeviceGetUtilizationRates(handle).gpu for handle in handles(library)]


def handles(library: Any) -> list[Any]:
    """Return the GPUs that NVML will open. It counts those too that a job may not use, or that have been lost."""
    found = (ask(partial(library.nvmlDeviceGetHandleByIndex, n), None) for n in range(library.nvmlDeviceGetCount()))
    return [handle for handle in found if handle is not None]


def _nvidia_gpus() -> list[Gpu]:
    with nvml() as library:
        return [_nvidia_gpu(library, handle) for handle in handles(library)]


def _nvidia_gpu(library: Any, handle: Any) -> Gpu:
    """Under WSL, driver 555 gives a name that is not text. Unified memory has no size, nor has MIG for a user."""
    return Gpu(
        vendor="NVIDIA",
        name=ask(lambda: library.nvmlDeviceGetName(handle), "NVIDIA GPU"),
        driver=ask(library.nvmlSystemGetDriverVersion, "unknown"),
        architecture=ask(lambda: "{}.{}".format(*library.nvmlDeviceGetCudaComputeCapability(handle)), None),
        memory_bytes=ask(lambda: library.nvmlDeviceGetMemoryInfo(handle).total, None),
    )


def _drm_gpus(sysfs: Path) -> Iterator[Gpu]:
    targets = _amd_targets(sysfs)
    for node in sorted(sysfs.glob("class/drm/renderD*")):
        device = node / "device"
        vendor_id, memory = read_fact(device / "vendor"), read_fact(device / "mem_info_vram_total")
        vendor = _PCI_VENDORS.get(vendor_id, vendor_id or "unknown")
        yield Gpu(
            vendor=vendor,
            name=f"{vendor} device {read_fact(device / 'device') or node.name}",
            driver=(device / "driver").resolve().name,
            architecture=targets.get(node.name),
            memory_bytes=int(memory) if memory.isdigit() else None,
        )


def _amd_targets(sysfs: Path) -> dict[str, str]:
    """The gfx target behind each render node, from the topology that ROCm's kernel driver publishes."""
    targets = {}
    for path in sysfs.glob("class/kfd/kfd/topology/nodes/*/properties"):
        with suppress(KeyError):
            numbers = dict(re.findall(r"^(\w+) (\d+)$", read_fact(path), re.MULTILINE))
            if version := int(numbers["gfx_target_version"]):
                name = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
                targets[f"renderD{numbers['drm_render_minor']}"] = name
    return targets
