"""What this machine has: processor, memory and GPUs."""

import math
import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from harness.parsers.cpu_features import features_in_cpuinfo
from harness.schema.host import Host
from harness.system import process
from harness.system.facts import ask
from harness.system.files import read_fact
from harness.system.gpus import find_gpus

_CGROUPS = Path("/sys/fs/cgroup")
_CAPABILITIES = {"ipc_lock": 14, "sys_nice": 23}


def describe() -> Host:
    return Host(
        os=os_name(),
        kernel=platform.release(),
        machine=platform.machine(),
        cpu=_cpu_name(),
        cpu_features=features_in_cpuinfo(" ".join(_cpuinfo("flags|Features")).split()),
        physical_cores=ask(lambda: psutil.cpu_count(logical=False), None),
        usable_cores=usable_cores(),
        memory_bytes=ask(lambda: psutil.virtual_memory().total, 0) or _physical_memory(),
        gpus=find_gpus(),
    )


def os_name() -> str:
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
        limit = (
            read_fact(group / "cpu.max")
            or f"{read_fact(group / 'cpu.cfs_quota_us')} {read_fact(group / 'cpu.cfs_period_us')}"
        )
        if quota := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", limit):
            cores = min(cores, math.ceil(int(quota[1]) / int(quota[2])))
    return cores


def usable_memory(cgroups: Path = _CGROUPS) -> int:
    names = ("memory.max", "memory.limit_in_bytes")
    limits = (read_fact(group / name) for group in _own_cgroups(cgroups, "memory") for name in names)
    available = ask(lambda: psutil.virtual_memory().available, 0) or _physical_memory()
    return min([available, *(int(limit) for limit in limits if limit.isdigit())])


def oom_kills() -> int:
    """Return how many processes were killed for lack of memory: in this control group or, without one, on this host."""
    own = (
        group / name for group in _own_cgroups(_CGROUPS, "memory") for name in ("memory.events", "memory.oom_control")
    )
    counts = (re.search(r"^oom_kill (\d+)", read_fact(path), re.MULTILINE) for path in (*own, Path("/proc/vmstat")))
    return next((int(found[1]) for found in counts if found), 0)


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _own_cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either version of cgroups."""
    for controllers, name in re.findall(r"^\d+:([^:\n]*):(.*)$", read_fact(Path("/proc/self/cgroup")), re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / controllers / part for part in (group, *group.parents))
