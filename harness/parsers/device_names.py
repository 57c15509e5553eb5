"""What the names of devices, buffers and shared libraries mean."""

import re
from collections.abc import Mapping

from harness.backends import BACKENDS
from harness.parsers.log_facts import Described

ONLY_IN_LOGS = ("rpc", "opencl", "cann", "musa", "kompute", "webgpu")
"""The backends that no recipe can build, and that are known in a log."""

# Pinned buffers carry a backend's name, and are host memory all the same.
_HOST = re.compile(r"CPU(_\w+)?|AMX|BLAS|\w+_Host")
_SOFTWARE = re.compile(r"llvmpipe|lavapipe|softpipe|swiftshader|Microsoft Basic Render", re.IGNORECASE)
# SYCL offers a CPU as if it were a GPU. Vulkan names real integrated GPUs after their CPU, so this is for SYCL only.
_PROCESSOR = re.compile(r"\bCPU\b|Xeon|Core\(TM\)|EPYC|Ryzen|Threadripper|Processor|Emulation")
_AMD = re.compile(r"\bAMD\b|Radeon|Instinct")


def is_host(name: str) -> bool:
    return bool(_HOST.fullmatch(name))


def is_parallel(name: str) -> bool:
    """Under `--split-mode tensor` every name is Meta(). llama.cpp means to list the members in it, and does not."""
    return name.startswith("Meta(")


def is_mapped(buffer: str) -> bool:
    """Before late 2026 a mapped buffer spans from its first tensor to its last, so its size can overstate."""
    return buffer.endswith("_Mapped") or buffer in ("CPU", "Metal")


def devices_of(buffer: str, known: Mapping[str, Described]) -> list[str]:
    """The devices behind a buffer that is not the host's."""
    if is_parallel(buffer):
        named = re.findall(r"[^(),]+", buffer.removeprefix("Meta"))
        return named or [name for name, described in known.items() if described.is_member] or [buffer]
    if buffer == "OpenCL" and "GPUOpenCL" in known:
        return ["GPUOpenCL"]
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
    return next((each for each in ONLY_IN_LOGS if name.lower().removeprefix("gpu").startswith(each)), None)


def is_software(device: str, description: str) -> bool:
    return bool(_SOFTWARE.search(description) or (device.startswith("SYCL") and _PROCESSOR.search(description)))


def why_unknown(device: str) -> str:
    if is_parallel(device):
        return f"the weights are in {device}, and the `- device N:` lines that name its members are missing"
    return f"it is not known whether {device} is a device or the host"


def is_llama_library(name: str) -> bool:
    return bool(re.match(r"lib(llama|ggml|mtmd|llava)", name))


def is_gpu_backend(name: str) -> bool:
    return bool(re.match(r"libggml-(?!base|cpu|blas|amx|zendnn|rpc)[a-z]", name))
