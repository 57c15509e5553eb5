"""Token ids from llama-tokenize."""

import json
import re
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from harness.errors import StageError
from harness.parsers.llama_log import read_facts
from harness.programs.clean_environment import Sandbox
from harness.schema.build import TOKENIZE
from harness.system import logfile, process

_IDS = re.compile(r"^\[[\d, ]*\]$", re.MULTILINE)


def tokenize(command: process.Argv, model: Path, box: Sandbox, log: Path, text: str) -> list[int]:
    with NamedTemporaryFile(prefix="llama-harness-") as file:
        Path(file.name).write_bytes(text.encode())
        argv: process.Argv = [*command, "-m", model, "-f", file.name, "--ids", "--no-bos", "--no-escape"]
        env = {name: value for name, value in box.env.items() if not name.startswith("LLAMA_ARG_")}
        done = replace(box, env=env).run(argv, timeout=600, log=log)
    if done.ok and (lines := _IDS.findall(done.output)):
        return list(json.loads(lines[-1]))
    if found := read_facts(logfile.from_file(log)).failure:
        raise StageError(found.class_, "model", found.summary, found.hint, found.evidence)
    raise StageError("crash", "model", f"{TOKENIZE} gave no tokens: {done.last_line:.200}", f"Read {log.name}.")
