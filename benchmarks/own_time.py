"""Run the command, and write to the file `waited` the seconds in which it only waited for llama.cpp's processes."""

import time
from pathlib import Path

from harness.cli.main import main
from harness.programs import terminal
from harness.system import process

waits = []


def count(owner, name, applies=lambda *_: True):
    original = getattr(owner, name)

    def counted(*args):
        started = time.perf_counter()
        try:
            return original(*args)
        finally:
            if applies(*args):
                waits.append(time.perf_counter() - started)

    setattr(owner, name, counted)


if __name__ == "__main__":
    count(terminal._Watcher, "read_until")
    count(terminal._Watcher, "status")
    count(process, "_wait", lambda child, *_: Path(child.args[0]).name.startswith("llama"))
    try:
        main()
    finally:
        Path("waited").write_text(str(sum(waits)))
