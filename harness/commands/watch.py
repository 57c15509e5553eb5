"""The `watch` command: run any program that uses llama.cpp, and judge where its models ran."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from harness.checks.process import ANY_PLACEMENT
from harness.errors import UsageError
from harness.features.watch.follow import Asked, watch_program
from harness.recipe.for_commands import load_expectations
from harness.redaction import Secrets
from harness.schema.record import Record, Watch
from harness.system import environment
from harness.system.progress import Progress
from harness.verdicts.recorder import Recorder


def watch(
    argv: Sequence[str],
    logs: Path,
    progress: Progress,
    *,
    offload: str | None,
    backend: str | None,
    overrides: Sequence[str],
    enforce: bool,
    stdout_to_stderr: bool,
) -> Record:
    """Without an expectation, any placement is fine, a software device included."""
    expect = load_expectations(offload, backend, overrides)
    if enforce and expect is None:
        raise UsageError("--enforce has nothing to enforce", "Add --expect full, --backend or --set expect.KEY=VALUE.")
    if not shutil.which(argv[0]):
        hint = "Give a program and its arguments after `--`. For a line of shell, use: -- sh -c 'LINE'"
        raise UsageError(f"{argv[0]} is not a program that can be run", hint)
    asked = Asked(tuple(argv), expect or ANY_PLACEMENT, backend, enforce, stdout_to_stderr)
    recorder = Recorder("watch", None, logs, progress, secrets=Secrets.of_any_program(argv))
    steering = dict.fromkeys(environment.hidden_inputs({}), "")

    def work() -> None:
        recorder.add(Watch(argv=asked.argv, env=environment.for_record(os.environ, steering)))
        recorder.checkpoint()
        watch_program(asked, recorder.folder, recorder.progress)

    return recorder.run(work)
