"""What a running process shows, whatever its log says: the llama.cpp files that it has mapped, and its arguments."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from harness.launchers.base import Live
from harness.llama_flags import DEVICE, GPU_LAYERS, OVERRIDE_TENSOR
from harness.parsers.device_names import is_gpu_backend, is_llama_library
from harness.system import files, native, process

_GONE = "deleted"
_INJECTING = ("LD_PRELOAD", "DYLD_INSERT_LIBRARIES", "GGML_BACKEND_PATH")
_SYMBOL = re.compile(rb"\0_?(ggml|llama)_\w+\0")
_GGML_LIBRARY = re.compile(r"/libggml-([a-z]+)[^/]*$")
_OF_THE_HOST = {"base", "cpu", "blas"}


def loaded_files(live: Live, env: Mapping[str, str]) -> dict[str, str] | None:
    """Their hashes by path, or None if the system will not tell."""
    with suppress(psutil.Error, OSError):
        mapped = _from_proc(live.pid) if Path(f"/proc/{live.pid}/maps").exists() else from_lsof(live.pid)
        ours = {path for path in mapped if is_llama_library(Path(path).name)} | _injected(mapped, env, live.root)
        if live.executable is not None:
            ours.add(os.path.realpath(live.executable) if live.executable else psutil.Process(live.pid).exe())
        here = {name: path for name in ours if (path := Path(live.root + name)).exists()}
        hashes = dict(zip(here, files.sha256_of_each(here.values()), strict=True))
        return {name: hashes.get(name, _GONE) for name in sorted(ours)} if mapped else None
    return None


def unloaded_backends(loaded: Iterable[str]) -> tuple[str, ...]:
    """The libraries of GPU backends that lie beside loaded files, and are not loaded themselves."""
    paths = set(map(Path, loaded))
    found = (each for folder in {path.parent for path in paths} for each in folder.glob("libggml-*"))
    return tuple(sorted({each.name for each in found if is_gpu_backend(each.name) and each.resolve() not in paths}))


def mapped_names(pid: int) -> set[str]:
    """The names of a process's mapped files, or none where there is no /proc."""
    with suppress(OSError):
        return {Path(path).name.removesuffix(" (deleted)") for path in _from_proc(pid)}
    return set()


def _injected(mapped: set[str], env: Mapping[str, str], root: str) -> set[str]:
    """Files of any name that the environment put into the process, if they have to do with ggml or llama."""
    words = (word for name in _INJECTING for word in re.split(r"[:\s]", env.get(name, "")) if word)
    names = {name for word in words for name in (Path(word).name, Path(word).resolve().name)}
    injected = (path for path in map(Path, mapped) if path.name in names and not native.is_own(path))
    return {str(path) for path in injected if _SYMBOL.search(Path(f"{root}{path}").read_bytes())}


def _from_proc(pid: int) -> set[str]:
    # A file that was replaced since it was mapped is listed as "NAME (deleted)", and so matches no hash.
    lines = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).split("\n")
    return {fields[5] for line in lines if len(fields := line.split(maxsplit=5)) == 6}


def from_lsof(pid: int) -> set[str]:
    """macOS has no /proc, and psutil lists no mappings there."""
    lsof = shutil.which("lsof") or "/usr/sbin/lsof"
    done = process.run([lsof, "-n", "-P", "-p", str(pid), "-Fn"], env={"LC_ALL": "C"}, timeout=60)
    escaped = re.findall(r"^n(/.*)", done.output, re.MULTILINE)
    return {os.fsdecode(path.encode().decode("unicode_escape").encode("latin-1")) for path in escaped}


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
