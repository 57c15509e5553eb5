"""NVIDIA's CUDA toolkit."""

import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from harness.backends import BACKENDS, is_on
from harness.schema.printed import Finding
from harness.schema.results import Reason
from harness.system import process
from harness.toolkits.base import Commands, Setup, Toolkit


class Cuda(Toolkit):
    native_architecture = "native"

    def set_up(self, commands: Commands, env: Mapping[str, str]) -> Setup:
        # Linking an executable would otherwise need the driver's libcuda, which a builder may not have.
        added = {"LDFLAGS": f"{env.get('LDFLAGS', '')} -Wl,--allow-shlib-undefined".strip()}
        nvcc, *args = commands["CUDA"]
        real = Path(nvcc).resolve()
        if real.name != "nvcc" or real.parent == Path("/usr/bin"):  # a launcher's link, or the distribution's package
            return Setup(added, {"CMAKE_CUDA_COMPILER": ";".join([nvcc, *args])})
        home = real.parent.parent
        # conda keeps the toolkit's headers and libraries under targets/.
        root = next((link.parent.parent for link in home.glob("targets/*/bin/nvcc")), home)
        libraries = {path.parent.resolve() for name in ("lib64", "lib") for path in root.glob(f"{name}/libcudart.so*")}
        options = {"CMAKE_CUDA_COMPILER": ";".join([str(real), *args]), "CUDAToolkit_ROOT": str(root)}
        return Setup(added, options, tuple(sorted(libraries)))

    def defaults_to_host_gpus(self, options: Mapping[str, str]) -> bool:
        return is_on(options["GGML_NATIVE"])

    def gpu_code(self, binaries: Iterable[Path]) -> tuple[str, ...] | None:
        return architectures(binaries, None)

    def explain_driver_error(self, message: str, detail: str) -> Finding | None:
        """`detail` is the driver's CUDA version, such as 12040, or 0 without a driver."""
        if "insufficient" not in message:
            return None
        if detail == "0":
            return Finding(
                name="driver library",
                needed_to="run",
                status="missing",
                detail="libcuda.so.1 is not installed; it comes with NVIDIA's driver",
                hint=BACKENDS["cuda"].no_device_hint,
                reason=Reason.NO_DRIVER_LIBRARY,
            )
        return Finding(
            name="driver",
            needed_to="run",
            status="missing",
            detail=f"it is older than the toolkit: it supports CUDA {int(detail) // 1000}.{int(detail) % 1000 // 10}",
            hint="Update the driver, or build with an older toolkit.",
        )


def architectures(binaries: Iterable[Path], nvcc: Path | None) -> tuple[str, ...] | None:
    """Return the architectures that the binaries hold code for, or `None` without cuobjdump or GPU code.

    `sm_90` is machine code and `compute_90` is PTX.
    """
    tool = (nvcc and shutil.which("cuobjdump", path=nvcc.resolve().parent)) or shutil.which("cuobjdump")
    by_name = {path.name: path for path in binaries}
    holder = by_name.get("libggml-cuda.so") or by_name.get("llama-cli")  # the latter in a static build
    if not tool or not holder:
        return None
    listing = "".join(process.run([tool, flag, holder], timeout=300).output for flag in ("--list-elf", "--list-ptx"))
    found = re.findall(r"\.sm_(\d+[a-z]?)\.(cubin|ptx)$", listing, re.MULTILINE)
    return tuple(sorted({f"{'sm' if kind == 'cubin' else 'compute'}_{number}" for number, kind in found})) or None
