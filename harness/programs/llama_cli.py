"""Ask a llama.cpp program for its flags and its devices."""

import re
from collections.abc import Mapping
from pathlib import Path

from harness.errors import StageError
from harness.parsers.llama_log import read_facts
from harness.programs.clean_environment import Sandbox
from harness.programs.flags.help import Flags
from harness.system import logfile, process

_PROBE_SECONDS = 300  # a first start can compile GPU kernels


def ask_flags(program: Path, box: Sandbox, log: Path, timeout: int) -> Flags:
    done = process.run([program, "--help"], env=box.env, cwd=box.cwd, timeout=timeout, log=log)
    if done.ok:
        return Flags.parse(program.name, done.output)
    if done.stopped:
        raise StageError("timeout", "run", f"{program.name} --help did not end within {timeout} s", f"Read {log.name}.")
    if found := read_facts(logfile.from_file(log)).failure:
        raise StageError.from_failure(found, "run")
    raise StageError(
        "runtime-environment",
        "run",
        f"{program.name} does not start (status {done.status}) {done.last_line}".strip(),
        "Check that it was built for this system and this CPU.",
    )


def list_devices(program: Path, box: Sandbox, log: Path, extra_env: Mapping[str, str]) -> dict[str, str] | None:
    """Descriptions by name, or None if the program will not say."""
    env = {**box.env, **extra_env}
    done = process.run([program, "--list-devices"], env=env, cwd=box.cwd, timeout=_PROBE_SECONDS, log=log)
    _, found, listing = done.output.partition("Available devices:")
    return dict(re.findall(r"^ +(\S+): (.*) \(\d+ MiB, \d+ MiB free\)", listing, re.MULTILINE)) if found else None
