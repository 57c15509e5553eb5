"""The code that one vendor's toolkit needs."""

import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from harness.backends import BACKENDS, is_on
from harness.schema.printed import Finding
from harness.schema.results import Reason
from harness.system import process

Commands = Mapping[str, Sequence[str]]
"""Each language's compiler, with its arguments."""


@dataclass(frozen=True)
class Setup:
    """What a build needs in order to use a toolkit."""

    env: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    library_folders: tuple[Path, ...] = ()


class Toolkit:
    native_architecture: str | None = None
    """The value that makes CMake take the architectures from this host's GPUs, where CMake needs one."""

    def compiler_paths(self, language: str, env: Mapping[str, str]) -> Iterator[str]:
        """Yield where the toolkit's own tools say that a compiler is."""
        return iter(())

    def set_up(self, commands: Commands, env: Mapping[str, str]) -> Setup:
        return Setup()

    def defaults_to_host_gpus(self, options: Mapping[str, str]) -> bool:
        """Whether llama.cpp builds for this host's GPUs when the options name no architecture."""
        return False

    def gpu_code(self, binaries: Iterable[Path]) -> tuple[str, ...] | None:
        """Return the architectures that binaries built elsewhere hold code for, or `None` if that cannot be listed."""
        return None

    def explain_driver_error(self, message: str, detail: str) -> Finding | None:
        """Return the cause of an error that the device probe printed, if it is known."""
        return None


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
        gap = partial(Finding, needed_to="run", status="missing")
        if detail == "0":
            why, hint = "libcuda.so.1 is not installed; it comes with NVIDIA's driver", BACKENDS["cuda"].no_device_hint
            return gap(name="driver library", detail=why, hint=hint, reason=Reason.NO_DRIVER_LIBRARY)
        why = f"it is older than the toolkit: it supports CUDA {int(detail) // 1000}.{int(detail) % 1000 // 10}"
        return gap(name="driver", detail=why, hint="Update the driver, or build with an older toolkit.")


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


class Hip(Toolkit):
    """AMD's ROCm."""

    def compiler_paths(self, language: str, env: Mapping[str, str]) -> Iterator[str]:
        if language == "HIP" and (folder := _hipconfig("-l", env)):
            yield f"{folder}/clang"

    def set_up(self, commands: Commands, env: Mapping[str, str]) -> Setup:
        clang, *args = commands["HIP"]
        added = {"HIPCXX": " ".join([clang, *map(shlex.quote, args)])}
        homes = (home for home in Path(clang).parents if (home / "lib/cmake/hip").is_dir())
        home = next(homes, None) or _hipconfig("-R", env)
        # A distribution's clang knows where its device libraries are, and ROCM_PATH would make it look elsewhere.
        if home and Path(home) not in (Path("/"), Path("/usr")):
            added |= {name: env.get(name, str(home)) for name in ("ROCM_PATH", "HIP_PATH")}
        return Setup(env=added)

    def defaults_to_host_gpus(self, options: Mapping[str, str]) -> bool:
        return True


def _hipconfig(flag: str, env: Mapping[str, str]) -> str | None:
    done = process.run(["hipconfig", flag], env=env, timeout=60)
    return done.last_line if done.ok else None


class Sycl(Toolkit):
    """Intel's oneAPI."""

    def set_up(self, commands: Commands, env: Mapping[str, str]) -> Setup:
        return Setup(options={f"CMAKE_{language}_COMPILER": command[0] for language, command in commands.items()})


_TOOLKITS = {"cuda": Cuda(), "hip": Hip(), "sycl": Sycl()}


def toolkit_for(backend: str) -> Toolkit:
    return _TOOLKITS.get(backend, Toolkit())
