"""A process that outlives the harness just long enough to clean up after it, even after SIGKILL.

The guardian reads a pipe that only the harness holds open. `+KEY TASK` adds a task, in JSON, and `-KEY` removes it.
When the pipe closes, the guardian carries out the tasks that are left: it kills children, removes containers, and
hides secrets in files.
It runs as a script, and imports nothing of the harness before it has work to do.
"""

import sys


def _read_tasks() -> list[str]:
    tasks: dict[str, str] = {}
    for line in sys.stdin:
        key, _, task = line[1:].rstrip().partition(" ")
        if line[0] == "-":
            tasks.pop(key, None)
        elif line.endswith("\n"):  # the harness may be killed in the middle of a line
            tasks[key] = task
    return list(tasks.values())


def _carry_out(lines: list[str], root: str) -> None:
    import json
    import site  # the interpreter starts without it, which saves time on every run
    import subprocess

    site.main()
    sys.path.insert(0, root)
    from harness.system.process_tree import Tree

    tasks = [json.loads(line) for line in lines]
    for task in tasks:
        if "leader" in task:
            Tree(task["leader"], task["mark"]).kill()
    for task in tasks:
        if "command" in task:
            subprocess.run(task["command"], check=False)
    for task in tasks:
        if "folder" in task:
            _hide_secrets(task["folder"], task["secrets"], task["except"])


def _hide_secrets(folder: str, values: list[str], skipped: str) -> None:
    from contextlib import suppress
    from pathlib import Path

    from harness.redaction import Secrets
    from harness.system.hidden_files import hide_in_file

    secrets = Secrets(tuple(values))
    for path in sorted(Path(folder).rglob("*")):
        with suppress(OSError):
            if path.is_file() and path.name != skipped:
                hide_in_file(path, secrets)


if __name__ == "__main__" and (left := _read_tasks()):
    _carry_out(left, sys.argv[1])
