"""The `llama-harness` command."""

import gc
import io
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
)
from harness.errors import Exit
from harness.redaction import hide_logins

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    verify.verify,
    build.build,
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
    app.command()(command)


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="llama-harness")
    except Exception:
        print(
            f"{hide_logins(traceback.format_exc())}This is a bug in llama-harness. Please report it.", file=sys.stderr
        )
        sys.exit(Exit.BUG)
    finally:
        gc.freeze()  # spares the collection at exit
