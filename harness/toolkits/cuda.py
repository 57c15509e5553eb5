"""The GPU architectures that a CUDA binary really holds."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from harness.system import process


def architectures(binaries: Iterable[Path], nvcc: Path | None) -> tuple[str, ...] | None:
    """`sm_90` is machine code and `compute_90` is PTX. None without cuobjdump, or without any GPU code."""
    tool = (nvcc and shutil.which("cuobjdump", path=nvcc.resolve().parent)) or shutil.which("cuobjdump")
    by_name = {path.name: path for path in binaries}
    holder = by_name.get("libggml-cuda.so") or by_name.get("llama-cli")  # the latter in a static build
    if not tool or not holder:
        return None
    listing = "".join(process.run([tool, flag, holder], timeout=300).output for flag in ("--list-elf", "--list-ptx"))
    found = re.findall(r"\.sm_(\d+[a-z]?)\.(cubin|ptx)$", listing, re.MULTILINE)
    return tuple(sorted({f"{'sm' if kind == 'cubin' else 'compute'}_{number}" for number, kind in found})) or None
