"""The GPUs that the system's drivers know of."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.schema.host import Gpu
from harness.system.files import read_fact

_BUSY = "class/drm/renderD*/device/gpu_busy_percent"
_PCI_VENDORS = {"0x1002": "AMD", "0x8086": "Intel", "0x10de": "NVIDIA"}


def find_gpus(sysfs: Path = Path("/sys")) -> tuple[Gpu, ...]:
    if platform.system() == "Darwin":
        on_chip = platform.machine() == "arm64"
        return (Gpu(vendor="Apple", name="Apple silicon GPU", driver="Metal"),) if on_chip else ()
    nvidia = _nvidia_gpus()
    return (*nvidia, *(gpu for gpu in _drm_gpus(sysfs) if not (nvidia and gpu.vendor == "NVIDIA")))


@contextmanager
def nvml() -> Iterator[Any]:
    """NVIDIA's management library, started. Raises `pynvml.NVMLError` where there is no driver."""
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def utilisation(sysfs: Path = Path("/sys")) -> int | None:
    """The percentage of the busiest GPU, whoever is using it. NVIDIA's and AMD's drivers give one."""
    import pynvml

    figures = [int(text) for path in sysfs.glob(_BUSY) if (text := read_fact(path)).isdigit()]
    with suppress(pynvml.NVMLError), nvml() as library:
        for handle in map(library.nvmlDeviceGetHandleByIndex, range(library.nvmlDeviceGetCount())):
            figures.append(library.nvmlDeviceGetUtilizationRates(handle).gpu)
    return max(figures, default=None)


def _nvidia_gpus() -> list[Gpu]:
    import pynvml

    gpus = []
    with suppress(pynvml.NVMLError), nvml() as library:
        for handle in map(library.nvmlDeviceGetHandleByIndex, range(library.nvmlDeviceGetCount())):
            memory = None
            with suppress(pynvml.NVMLError):  # not given for unified memory, nor under MIG without privileges
                memory = library.nvmlDeviceGetMemoryInfo(handle).total
            gpus.append(
                Gpu(
                    vendor="NVIDIA",
                    name=library.nvmlDeviceGetName(handle),
                    driver=library.nvmlSystemGetDriverVersion(),
                    architecture="{}.{}".format(*library.nvmlDeviceGetCudaComputeCapability(handle)),
                    memory_bytes=memory,
                )
            )
    return gpus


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
