"""What the process of a running server shows about where its weights can be, whatever its log says."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

_GGML_LIBRARY = re.compile(r"/libggml-([a-z]+)[^/]*$")
_OF_THE_HOST = {"base", "cpu", "blas"}


def arguments_of(pid: int) -> list[str]:
    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).cmdline()
    return []


def gpu_layers(arguments: Sequence[str]) -> int | None:
    """Return the number of layers that a command line asks for, or `None` if it gives no number."""
    value = _last_value(arguments, ("-ngl", "--gpu-layers", "--n-gpu-layers")) or ""
    return int(value) if re.fullmatch("[0-9]{1,9}", value) else None


def is_cpu_only(arguments: Sequence[str], mapped: Iterable[str]) -> bool:
    """Whether the process cannot have weights on a device. A static build does not show its backends."""
    backends = {found[1] for found in map(_GGML_LIBRARY.search, mapped) if found}
    has_overrides = _last_value(arguments, ("-ot", "--override-tensor")) is not None
    are_devices_off = _last_value(arguments, ("-dev", "--device")) == "none" and not has_overrides
    return are_devices_off or ("cpu" in backends and backends <= _OF_THE_HOST)


def stderr_file(pid: int) -> str | None:
    """Return the regular file that a process's standard error goes to. Only Linux shows it."""
    with suppress(OSError):
        link = Path(f"/proc/{pid}/fd/2")
        return os.fspath(link.readlink()) if link.is_file() else None
    return None


def _last_value(arguments: Sequence[str], flags: Collection[str]) -> str | None:
    values = [value for flag, value in pairwise(arguments) if flag.replace("_", "-") in flags]
    return values[-1] if values else None
