"""What a process uses, and what else the host is doing meanwhile."""

import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import psutil

from harness.schema.observation import DriverReading
from harness.schema.speed import Usage
from harness.system.files import read_fact
from harness.system.host import ask, handles, nvml, utilisation

_LONGEST_PAUSE = 0.25
# Any other node counts as a GPU's, so that an unfamiliar driver gives no false contradiction.
_ORDINARY = re.compile(r"/dev/(null|zero|full|u?random|tty|ptmx|pts/|shm/|hugepages/|mqueue/|cpu_dma_latency)")
_DRM_MEMORY = re.compile(r"^drm-(total|resident|memory)-(?!cycles)(\S+):\s*(\d+)(?: (KiB|MiB))?$", re.MULTILINE)
_UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20}
_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO
_UNACCOUNTED = {
    "/dev/kfd": "ROCm's memory is not in DRM's figures on every kernel",
    "/dev/dxg": "under WSL, Windows manages GPU memory and gives no figure for a process",
}


class Monitor:
    """Samples in a thread: often at first, so that a short run is seen, and then too seldom to disturb."""

    def __init__(self, env: Mapping[str, str], on_gpu: bool) -> None:
        self.usage = Usage()
        self._env, self._on_gpu = env, on_gpu
        self._peaks: dict[str, int] = {}
        self._over = threading.Event()
        self._held = ExitStack()
        self._child: psutil.Process | None = None

    def __enter__(self) -> Self:
        if self._on_gpu:
            ask(lambda: self._held.enter_context(nvml()), None)  # starting it for each sample would be slow
        self._started, self._others = time.monotonic(), others_seconds()
        return self

    def follow(self, pid: int) -> None:
        self._child = psutil.Process(pid)
        self._others -= self._child_seconds()
        thread = threading.Thread(target=self._watch, args=(self._child,), daemon=True)
        thread.start()
        self._held.callback(thread.join)

    def __exit__(self, *error: object) -> None:
        others = others_seconds() - self._child_seconds() - self._others
        load = max(0.0, round(others / (time.monotonic() - self._started), 1))
        self._over.set()
        self._held.close()
        self.usage = Usage(other_load=load, **self._peaks)

    def _child_seconds(self) -> float:
        """Once it has ended, its time counts as ours."""
        with suppress(psutil.Error):
            return sum(self._child.cpu_times()[:2]) if self._child else 0
        return 0

    def _watch(self, child: psutil.Process) -> None:
        pause = 0.005
        while not self._over.wait(pause):
            pause = min(pause * 1.2, _LONGEST_PAUSE)
            with suppress(psutil.Error):
                for name, value in self._sample(child).items():
                    if value is not None:
                        self._peaks[name] = max(self._peaks.get(name, 0), value)

    def _sample(self, child: psutil.Process) -> dict[str, int | None]:
        mark = re.search(r"^VmHWM:\s*(\d+) kB", read_fact(Path(f"/proc/{child.pid}/status")), re.MULTILINE)
        found: dict[str, int | None] = {"peak_memory_bytes": int(mark[1]) << 10 if mark else child.memory_info().rss}
        if self._on_gpu and (reading := read_driver(child.pid, self._env)).nodes:
            found["gpu_memory_bytes"] = reading.device_bytes
            found["gpu_utilisation"] = utilisation()
        return found


def others_seconds() -> float:
    """The processor time of the whole host, less ours and that of our ended children."""
    times = psutil.cpu_times()
    busy: float = sum(getattr(times, name, 0) for name in ("user", "nice", "system", "irq", "softirq", "steal"))
    return busy - sum(os.times()[:4])


def held_memory(pid: int) -> int:
    """What a process has allocated and touched. Mapped files come and go with the page cache, and do not count."""
    sizes = re.findall(r"^(?:RssAnon|VmSwap):\s*(\d+) kB", read_fact(Path(f"/proc/{pid}/status")), re.MULTILINE)
    return sum(map(int, sizes)) << 10 or int(psutil.Process(pid).memory_info().rss)


def read_driver(pid: int, env: Mapping[str, str], proc: Path = Path("/proc")) -> DriverReading:
    """Ask the system what a process holds on GPUs: open device nodes, NVML, and DRM's fdinfo."""
    try:
        nodes = _open_nodes(proc / str(pid))
    except OSError:
        return DriverReading()
    names = sorted(set(nodes.values()))
    fdinfos = {fd: read_fact(proc / f"{pid}/fdinfo/{fd}") for fd, name in nodes.items() if "/dri/" in name}
    drm, gaps = _drm_memory(list(fdinfos.values()))
    drm_gpus = {nodes[fd] for fd, text in fdinfos.items() if _DRM_MEMORY.search(text)}
    nvidia: list[int] = []
    if any(name.startswith("/dev/nvidia") for name in names):
        nvidia, gap = _nvidia_memory(pid)
        gaps += gap
        if _has_own_pids(proc / str(pid)):
            gaps.append("in a container, NVML may mean another process by this id")
    others = [name for name in names if not name.startswith(("/dev/nvidia", "/dev/dri/", "/dev/udmabuf"))]
    gaps += [_UNACCOUNTED.get(name, f"{name} publishes no figures") for name in others]
    if "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in env:
        gaps.append("unified memory is not counted for a process")
    return DriverReading(
        nodes=tuple(names),
        nvidia_bytes=sum(nvidia) if nvidia else None,
        drm_bytes=drm,
        gpus=len(nvidia) + len(drm_gpus),
        gaps=tuple(gaps),
    )


def _has_own_pids(process: Path) -> bool:
    with suppress(OSError):
        return str((process / "ns/pid").readlink()) != _FIRST_PID_NAMESPACE
    return False


def _open_nodes(process: Path) -> dict[str, str]:
    nodes = {}
    for link in (process / "fd").iterdir():
        with suppress(FileNotFoundError):  # closed meanwhile
            target = str(link.readlink())
            if target.startswith("/dev/") and not _ORDINARY.match(target):
                nodes[link.name] = target
    return nodes


def _drm_memory(fdinfos: list[str]) -> tuple[dict[str, int], list[str]]:
    """See the kernel's Documentation/gpu/drm-usage-stats.rst. Descriptors that share a client count once."""
    clients = {tuple(re.findall(r"^drm-(?:driver|pdev|client-id):.*", text, re.MULTILINE)): text for text in fdinfos}
    held: Counter[str] = Counter()
    gaps = []
    for text in clients.values():
        regions: dict[str, int] = {}
        for _, region, amount, unit in _DRM_MEMORY.findall(text):
            regions[region] = max(regions.get(region, 0), int(amount) * _UNITS[unit])
        held.update(regions)
        if not regions and "nvidia-drm" not in text:
            gaps = ["a DRM driver of this kernel publishes no memory figures"]
    return dict(held), gaps


def _nvidia_memory(pid: int) -> tuple[list[int], list[str]]:
    try:
        with nvml() as library:
            listed = list(_listed_by_nvml(library, pid))
    except Exception as error:  # NVML's binding raises more than its own errors
        return [], [f"NVML did not answer ({error}), as happens under MIG without privileges"]
    if not listed:
        return [], ["NVML does not list the process, as happens in containers and under MPS"]
    figures = [size for size in listed if size is not None]
    if len(figures) < len(listed):
        return figures, ["NVML lists the process without a figure for its memory"]
    return figures, []


def _listed_by_nvml(library: Any, pid: int) -> Iterator[int | None]:
    """The process's memory on each GPU that lists it. A Vulkan program is in both lists, with the same figure."""
    for handle in handles(library):
        processes = library.nvmlDeviceGetComputeRunningProcesses(handle)
        processes += ask(partial(library.nvmlDeviceGetGraphicsRunningProcesses, handle), ())
        if sizes := [each.usedGpuMemory for each in processes if each.pid == pid]:
            yield max(filter(None, sizes), default=None)
