"""The `llama-harness` command."""

import gc
import signal
import sys
import traceback
from typing import Annotated

import typer

from harness import __version__
from harness.cli import (
    attest,
    audit,
    bench,
    bisect,
    build,
    check_server,
    clean,
    compare,
    diff,
    doctor,
    explain,
    gate,
    matrix,
    model,
    pin,
    report,
    tune,
    verify,
    watch,
)
from harness.cli.output import print_error
from harness.cli.streams import guard_streams
from harness.errors import Exit, PrerequisiteError, host_error
from harness.redaction import hide_logins

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    verify.verify,
    build.build,
    watch.watch,
    check_server.check_server,
    bench.bench,
    tune.tune,
    compare.compare,
    bisect.bisect,
    matrix.matrix,
    gate.gate,
    report.report,
    diff.diff,
    audit.audit,
    attest.attest,
    doctor.doctor,
    explain.explain,
    model.model,
    pin.pin,
    clean.clean,
):
    # All that follows the name of a watched program is that program's.
    app.command(context_settings={"allow_interspersed_args": command is not watch.watch})(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"llama-harness {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Build a pinned llama.cpp, run it, and prove where the model really ran.

    Exit codes: 0 pass, 1 fail, 2 bad input, 3 missing prerequisite, 4 inconclusive, 70 bug, 130 interrupted.
    """


def main() -> None:
    gc.set_threshold(200_000)  # most of a short run is imports, which make no garbage
    # A cancelled CI job or a closed terminal must end our children and leave a record, as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the system discards children's exit statuses
    stdout = guard_streams()
    status = _run_command()
    sys.stdout.flush()
    if stdout.error:
        summary = f"could not write to standard output: {stdout.error.strerror}"
        print_error(PrerequisiteError(summary, "Free some space, or send the output elsewhere."))
        status = status or Exit.PREREQUISITE
    gc.freeze()  # spares the collection at exit
    sys.exit(status)


def _run_command() -> int | str | None:
    """Run the command that the arguments name, and return its exit status."""
    try:
        app(prog_name="llama-harness")
    except SystemExit as ending:
        return ending.code
    except OSError as error:
        print_error(host_error(error))
        return Exit.PREREQUISITE
    except Exception:
        trace = hide_logins(traceback.format_exc())
        print(f"{trace}This is a bug in llama-harness. Please report it.", file=sys.stderr)
        return Exit.BUG
    return Exit.PASS
