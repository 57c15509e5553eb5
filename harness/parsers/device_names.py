"""What the names of devices and buffers mean."""

import re
from collections.abc import Mapping

from harness.backends import BACKENDS
from harness.parsers.log_facts import Described

# Pinned buffers carry a backend's name, and are host memory all the same.
_HOST = re.compile(r"CPU(_\w+)?|AMX|BLAS|\w+_Host|Meta\((CPU|\w+_Host)\b.*")
_SOFTWARE = re.compile(r"llvmpipe|lavapipe|softpipe|swiftshader|Microsoft Basic Render", re.IGNORECASE)
# SYCL offers a CPU as if it were a GPU. Vulkan names real integrated GPUs after their CPU, so this is for SYCL only.
_PROCESSOR = re.compile(r"\bCPU\b|Xeon|Core\(TM\)|EPYC|Ryzen|Threadripper|Processor|Emulation")
_AMD = re.compile(r"\bAMD\b|Radeon|Instinct")


def is_host(name: str) -> bool:
    return bool(_HOST.fullmatch(name))


def is_mapped(buffer: str) -> bool:
    """Before late 2026 a mapped buffer spans from its first tensor to its last, so its size can overstate."""
    return buffer.endswith("_Mapped") or buffer in ("CPU", "Metal")


def devices_of(buffer: str, known: Mapping[str, Described]) -> list[str]:
    """The devices behind a buffer that is not the host's."""
    if parts := re.fullmatch(r"Meta\((.*)\)", buffer):
        return parts[1].split(",")
    for name, described in known.items():
        # For a while, Vulkan named its buffers after the GPU.
        if not _backend_by_name(buffer) and described.description.startswith(buffer):
            return [name]
    return [re.sub(r"_(Mapped|Private|Split)$", "", buffer)]


def backend_of(device: str, description: str | None) -> str | None:
    backend = _backend_by_name(device)
    # Early HIP builds call themselves CUDA throughout.
    return "hip" if backend == "cuda" and _AMD.search(description or "") else backend


def _backend_by_name(name: str) -> str | None:
    for backend in BACKENDS.values():
        if backend.device_prefix and re.fullmatch(rf"(?:{backend.device_prefix})\d*(_\w+)?", name):
            return backend.name
    other = re.match(r"RPC|OpenCL|CANN|MUSA|Kompute|WebGPU", name)
    return other[0].lower() if other else None


def is_software(device: str, description: str) -> bool:
    return bool(_SOFTWARE.search(description) or (device.startswith("SYCL") and _PROCESSOR.search(description)))
