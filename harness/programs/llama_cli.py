"""Ask a llama.cpp program for its flags, its devices and its version."""

import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.checks.ending import ILLEGAL_INSTRUCTION
from harness.errors import StageError
from harness.parsers.llama_log import read_facts
from harness.programs.clean_environment import Sandbox
from harness.programs.flags import Flags
from harness.schema.build import Declared
from harness.system import logfile

_PROBE_SECONDS = 300  # a first start can compile GPU kernels


def ask_flags(name: str, command: Sequence[str], box: Sandbox, log: Path, timeout: int) -> Flags:
    done = box.run([*command, "--help"], timeout=timeout, log=log)
    if done.ok:
        return Flags.parse(name, done.output)
    if done.stopped:
        raise StageError("timeout", "run", f"{name} --help did not end within {timeout} s", f"Read {log.name}.")
    if found := read_facts(logfile.from_file(log)).failure:
        raise StageError.from_failure(found, "run")
    if done.status == -signal.SIGILL:
        raise StageError.from_failure(ILLEGAL_INSTRUCTION, "run")
    summary = f"{name} does not start (status {done.status}) {done.last_line}".strip()
    raise StageError("runtime-environment", "run", summary, "Check that it was built for this system and this CPU.")


def list_devices(
    command: Sequence[str], box: Sandbox, log: Path, extra_env: Mapping[str, str]
) -> dict[str, str] | None:
    """Descriptions by name, or None if the program will not say."""
    done = box.with_env(extra_env).run([*command, "--list-devices"], timeout=_PROBE_SECONDS, log=log)
    _, found, listing = done.output.partition("Available devices:")
    return dict(re.findall(r"^ +(\S+): (.*) \(\d+ MiB, \d+ MiB free\)", listing, re.MULTILINE)) if found else None


def why_not_loaded(command: Sequence[str], library: Path, box: Sandbox, log: Path, tries: int) -> str | None:
    """Return the loader's error for a backend's library. llama.cpp tells it only for a library that is named."""
    named = box.with_env({"GGML_BACKEND_PATH": str(library)})
    for _ in range(tries):  # it exits without waiting for its log's thread, which often loses the line
        if str(library) in (said := named.run([*command, "-lv", "5", "--list-devices"], timeout=_PROBE_SECONDS).output):
            break
    with log.open("a", encoding="utf-8") as file:
        file.write(said)
    path = re.escape(str(library))
    errors = rf"failed to load {path}: (?:{path}: )?(.+)|: (incompatible API .+)"
    found = re.search(errors, said)
    return found and next(filter(None, found.groups())).strip()[:500]


def ask_version(command: Sequence[str], box: Sandbox, log: Path) -> Declared:
    """Read `version: 9222 (3c585b3)`, or `version: 1.0.0 (build 1, commit f5e6915)`, and the compiler's line."""
    said = box.run([*command, "--version"], timeout=_PROBE_SECONDS, log=log).output
    patterns = {
        "version": r"^version: (\S{1,60})",
        "commit": r"^version: .*\b([0-9a-f]{7,40}(?:-dirty)?)\)",
        "compiler": r"^built with (.{1,200}?)(?: for .*)?$",
    }
    found = {name: re.search(pattern, said, re.MULTILINE) for name, pattern in patterns.items()}
    return Declared(**{name: match[1] for name, match in found.items() if match})
