"""What this machine has: processor, memory and GPUs."""

import math
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil

from harness.parsers.cpu_features import features_in_cpuinfo
from harness.schema.build import Gpu, Host
from harness.system import process
from harness.system.files import read_fact

T = TypeVar("T")
Default = TypeVar("Default")

_CGROUPS = Path("/sys/fs/cgroup")
_CAPABILITIES = {"ipc_lock": 14, "sys_nice": 23}
_BUSY = "class/drm/renderD*/device/gpu_busy_percent"
_PCI_VENDORS = {"0x1002": "AMD", "0x8086": "Intel", "0x10de": "NVIDIA"}


def ask(probe: Callable[[], T], otherwise: Default) -> T | Default:
    """Return the probe's answer. Drivers and emulated kernels fail in ways that their libraries do not declare."""
    try:
        return probe()
    except Exception:
        return otherwise


def describe() -> Host:
    return Host(
        os=_os_name(),
        kernel=platform.release(),
        machine=platform.machine(),
        cpu=_cpu_name(),
        cpu_features=features_in_cpuinfo(" ".join(_cpuinfo("flags|Features")).split()),
        physical_cores=ask(lambda: psutil.cpu_count(logical=False), None),
        usable_cores=usable_cores(),
        memory_bytes=ask(lambda: psutil.virtual_memory().total, 0) or _physical_memory(),
        gpus=find_gpus(),
    )


def _os_name() -> str:
    if platform.system() == "Darwin":
        return f"macOS {platform.mac_ver()[0]}"
    return ask(lambda: platform.freedesktop_os_release()["PRETTY_NAME"], platform.system())


def advice_for_os(advice: Mapping[str, str]) -> str:
    """Pick from advice by family of system: debian, fedora, arch, macos or any."""
    families = ["macos"] if platform.system() == "Darwin" else []
    release = ask(platform.freedesktop_os_release, dict[str, str]())
    families += [release.get("ID", ""), *release.get("ID_LIKE", "").split()]
    return next((advice[family] for family in families if family in advice), advice["any"])


def _cpu_name() -> str:
    if platform.system() == "Darwin":
        return process.run(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], timeout=10).last_line
    return next(iter(_cpuinfo("model name")), platform.machine())


def cpu_identity() -> list[str]:
    """All that code compiled with -march=native depends on."""
    return [_cpu_name(), *_cpuinfo("flags|Features|isa|CPU implementer|CPU part|cpu family|model")]


def _cpuinfo(fields: str) -> list[str]:
    return sorted(set(re.findall(rf"^(?:{fields})\s*: (.*)$", read_fact(Path("/proc/cpuinfo")), re.MULTILINE)))


def has_capability(name: str) -> bool:
    """Whether this process has a Linux capability. Root in a container may not; outside Linux, root has all."""
    effective = re.search(r"^CapEff:\s*(\w+)", read_fact(Path("/proc/self/status")), re.MULTILINE)
    return bool(int(effective[1], 16) >> _CAPABILITIES[name] & 1) if effective else os.geteuid() == 0


def usable_cores(cgroups: Path = _CGROUPS) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _own_cgroups(cgroups, "cpu"):
        older = (read_fact(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
        limit = read_fact(group / "cpu.max") or " ".join(older)
        if quota := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", limit):
            cores = min(cores, math.ceil(int(quota[1]) / int(quota[2])))
    return cores


def usable_memory(cgroups: Path = _CGROUPS) -> int:
    names = ("memory.max", "memory.limit_in_bytes")
    limits = (read_fact(group / name) for group in _own_cgroups(cgroups, "memory") for name in names)
    available = ask(lambda: psutil.virtual_memory().available, 0) or _physical_memory()
    return min([available, *(int(limit) for limit in limits if limit.isdigit())])


def memory_left(pid: int, cgroups: Path = _CGROUPS) -> int:
    """Return how much more a process can allocate, in its own control group. The page cache would make room."""
    left = [ask(lambda: psutil.virtual_memory().available, 0) or _physical_memory()]
    for group in _own_cgroups(cgroups, "memory", pid):
        limit = read_fact(group / "memory.max") or read_fact(group / "memory.limit_in_bytes")
        used = re.search(r"^(?:anon|total_rss) (\d+)", read_fact(group / "memory.stat"), re.MULTILINE)
        if limit.isdigit():
            left.append(max(0, int(limit) - int(used[1] if used else 0)))
    return min(left)


def oom_kills() -> int:
    """Return how many processes were killed for lack of memory: in this control group or, without one, on this host."""
    names = ("memory.events", "memory.oom_control")
    own = (group / name for group in _own_cgroups(_CGROUPS, "memory") for name in names)
    counts = (re.search(r"^oom_kill (\d+)", read_fact(path), re.MULTILINE) for path in (*own, Path("/proc/vmstat")))
    return next((int(found[1]) for found in counts if found), 0)


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _own_cgroups(root: Path, controller: str, pid: int | str = "self") -> Iterator[Path]:
    """A process's control group and those above it, in either version of cgroups."""
    listed = read_fact(Path(f"/proc/{pid}/cgroup"))
    for controllers, name in re.findall(r"^\d+:([^:\n]*):(.*)$", listed, re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / controllers / part for part in (group, *group.parents))


def find_gpus(sysfs: Path = Path("/sys")) -> tuple[Gpu, ...]:
    if platform.system() == "Darwin":
        on_chip = platform.machine() == "arm64"
        return (Gpu(vendor="Apple", name="Apple silicon GPU", driver="Metal"),) if on_chip else ()
    nvidia, others = _ask_each_nvidia_gpu(_nvidia_gpu), ask(lambda: list(_drm_gpus(sysfs)), ())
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
    figures += _ask_each_nvidia_gpu(lambda library, handle: library.nvmlDeviceGetUtilizationRates(handle).gpu)
    return max(figures, default=None)


def handles(library: Any) -> list[Any]:
    """Return the GPUs that NVML will open. It counts those too that a job may not use, or that have been lost."""
    found = (ask(partial(library.nvmlDeviceGetHandleByIndex, n), None) for n in range(library.nvmlDeviceGetCount()))
    return [handle for handle in found if handle is not None]


def _ask_each_nvidia_gpu(read: Callable[[Any, Any], T]) -> list[T]:
    """`read` takes the library and a GPU's handle. The list is empty if NVML fails."""
    with suppress(Exception), nvml() as library:
        return [read(library, handle) for handle in handles(library)]
    return []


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
