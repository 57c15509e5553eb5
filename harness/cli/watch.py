"""The `watch` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options, progress
from harness.cli.options import Placement
from harness.cli.output import reporting_errors
from harness.cli.recorded import conclude


def watch(
    command: Annotated[list[str], Argument(metavar="-- PROGRAM [ARGUMENT]...", help="What to run.")],
    expect: Annotated[Placement | None, Option(case_sensitive=False, help="Fail on any other placement.")] = None,
    backend: Annotated[str | None, Option(metavar="NAME", help="Fail if the weights are on another backend.")] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="expect.KEY=VALUE", help="Another expectation. Repeatable.")
    ] = None,
    enforce: Annotated[bool, Option("--enforce", help="Kill the program at the first graph that fails.")] = False,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Run any program that uses llama.cpp, prove where its models ran, and write a record.

    The program keeps its input, output and signals. The verdict goes to stderr, and is the exit code.

    Example: llama-harness watch --expect full -- python app.py
    """
    from harness.commands.watch import watch as run

    watching = partial(
        run,
        offload=expect.value if expect else None,
        backend=backend,
        overrides=overrides or (),
        enforce=enforce,
        stdout_to_stderr=as_json,
    )
    with reporting_errors(as_json):
        conclude(partial(watching, command, logs, progress.for_stderr()), logs, as_json)
