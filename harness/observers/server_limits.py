"""What the process of a running server shows about where its weights can be, whatever its log says."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from harness.llama_flags import DEVICE, GPU_LAYERS, OVERRIDE_TENSOR

_GGML_LIBRARY = re.compile(r"/libggml-([a-z]+)[^/]*$")
_OF_THE_HOST = {"base", "cpu", "blas"}


def arguments_of(pid: int) -> list[str]:
    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).cmdline()
    return []


def gpu_layers(arguments: Sequence[str]) -> int | None:
    """Return the number of layers that a command line asks for, or `None` if it gives no number."""
    value = ["", *GPU_LAYERS.values(arguments)][-1]
    return int(value) if re.fullmatch("[0-9]{1,9}", value) else None


def is_cpu_only(arguments: Sequence[str], mapped: Iterable[str]) -> bool:
    """Whether the process cannot have weights on a device. A static build does not show its backends."""
    backends = {found[1] for found in map(_GGML_LIBRARY.search, mapped) if found}
    are_devices_off = DEVICE.values(arguments)[-1:] == ["none"] and not OVERRIDE_TENSOR.values(arguments)
    return are_devices_off or ("cpu" in backends and backends <= _OF_THE_HOST)


def stderr_file(pid: int) -> str | None:
    """Return the regular file that a process's standard error goes to. Only Linux shows it."""
    with suppress(OSError):
        link = Path(f"/proc/{pid}/fd/2")
        return os.fspath(link.readlink()) if link.is_file() else None
    return None
