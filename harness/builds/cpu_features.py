"""The CPU extensions that a build really uses. CMake's options do not show them: a native build has them all OFF."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from harness.parsers.cpu_features import features_in_macros
from harness.system import process
from harness.system.files import read_fact

_VARIANT = re.compile(r"/(ggml-cpu[\w.-]*)\.dir/.*ggml-cpu\.c\.o")
_ABOUT_FILES = ("-o", "-c")


def cpu_features(build: Path, env: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Ask the compiler for its macros, under the flags that each variant of the CPU backend was compiled with."""
    found: dict[str, tuple[str, ...]] = {}
    for entry in json.loads(read_fact(build / "compile_commands.json") or "[]"):
        if variant := _VARIANT.search(entry["command"]):
            words = shlex.split(entry["command"])
            flags = words[: min(words.index(flag) for flag in _ABOUT_FILES)]
            done = process.run([*flags, "-dM", "-E", "-x", "c", "/dev/null"], env=env, cwd=build, timeout=60)
            found |= {variant[1]: features_in_macros(done.output)} if done.ok else {}
    return found
