"""The C libraries that were built when the harness was installed, and how to preload one into a program."""

import atexit
import functools
import importlib.metadata
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

PRELOAD_VARIABLE = "DYLD_INSERT_LIBRARIES" if sys.platform == "darwin" else "LD_PRELOAD"
# The loader splits its list at these, or expands what follows. Nothing can quote them.
_UNLISTABLE = re.compile(r"[\s:$]")


def library(name: str) -> Path | None:
    """Return the library that CMakeLists.txt calls `name`, or None if it was not built."""
    return _installed(f"llama-harness-{name}.so")


def why_missing(name: str) -> str:
    note = _installed(f"{name}.missing")
    cause = note.read_text().strip() if note else "it was not built"
    return f"the harness was installed without its {name} library ({cause}): install a C compiler, then the harness"


def preloading(path: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with the library preloaded, before any that `env` preloads already."""
    # A program that is built with AddressSanitizer otherwise refuses to start unless that library comes first.
    added = {PRELOAD_VARIABLE: str(_listable(path)), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    return {**env, **{name: ":".join(filter(None, [value, env.get(name)])) for name, value in added.items()}}


def is_the_systems(program: str) -> bool:
    """Whether macOS would count a program, or a script's interpreter, as its own. See native/trace_children.c."""
    path = shutil.which(program) or program
    with suppress(OSError), Path(path).open("rb") as file:
        path = os.fsdecode(script[1]) if (script := re.match(rb"#![ \t]*([^\s\0]+)", file.read(512))) else path
    return bool(re.match(r"/(bin|sbin|System|usr(?!/local/))/", os.path.realpath(path)))


def is_own(path: Path) -> bool:
    """Whether a file that a process has mapped is one of these libraries."""
    own = _installed(path.name) if path.name.startswith("llama-harness-") else None
    return own is not None and own.resolve() == path


@functools.cache
def _installed(filename: str) -> Path | None:
    # Not beside this file: an editable install leaves the Python code in the checkout.
    installed = next(iter(importlib.metadata.distributions(name="llama-harness")), None)
    path = installed and Path(str(installed.locate_file(f"harness/native/{filename}")))
    return path if path and path.is_file() else None


@functools.cache
def _listable(path: Path) -> Path:
    """Return `path`, or a link to it under a name that the loader can read."""
    if not _UNLISTABLE.search(str(path)):
        return path
    parent = "/tmp" if _UNLISTABLE.search(tempfile.gettempdir()) else None
    folder = Path(tempfile.mkdtemp(prefix="llama-harness-", dir=parent))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (link := folder / path.name).symlink_to(path)
    return link
