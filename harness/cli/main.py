"""The `llama-harness` command."""

import gc
import signal
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from itertools import chain
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from harness import __version__
from harness.cli import find_cause, measure, release, set_up, verify
from harness.cli.options import RecipeFlags
from harness.cli.output import guard_streams, print_error, print_json
from harness.errors import Exit, HarnessError, PrerequisiteError, StageError, as_harness_error, host_error
from harness.redaction import hide_logins
from harness.system import interrupts

_JOBS: dict[str, tuple[Callable[..., None], ...]] = {
    "Set up": (set_up.doctor, set_up.pin, set_up.model, set_up.build, set_up.bundle, set_up.clean),
    "Verify": (verify.verify, verify.self_test, verify.check_server, verify.watch),
    "Find a cause": (find_cause.explain, find_cause.diff, find_cause.bisect),
    "Measure": (measure.bench, measure.tune, measure.compare),
    "Run every night, and release": (release.matrix, release.report, release.gate, release.audit, release.attest),
}


class _ByJob(TyperGroup):
    """typer groups commands only in its rich help, which takes longer to import than all the rest."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job, functions in _JOBS.items():
            names = [each.__name__.replace("_", "-") for each in functions]
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names])


def _for_typer(command: Callable[..., None]) -> Callable[..., None]:
    """Spell out `flags` as the fields of `RecipeFlags`, and turn an error into its message and its exit code."""
    own, shared = signature(command).parameters, signature(RecipeFlags).parameters

    @wraps(command)
    def call(**given: Any) -> None:
        if "flags" in own:
            given["flags"] = RecipeFlags(**{name: given.pop(name) for name in shared})
        try:
            command(**given)
        except (HarnessError, OSError) as caught:
            error = as_harness_error(caught)
            print_error(error)
            if given["as_json"]:
                class_ = error.class_ if isinstance(error, StageError) else None
                print_json({"error": {"class": class_, "summary": hide_logins(error.summary), "hint": error.hint}})
            raise typer.Exit(error.exit_code) from None

    spelt = chain.from_iterable(shared.values() if name == "flags" else [own[name]] for name in own)
    call.__signature__ = Signature([each.replace(kind=each.KEYWORD_ONLY) for each in spelt])  # type: ignore[attr-defined]
    return call


app = typer.Typer(cls=_ByJob, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in chain.from_iterable(_JOBS.values()):
    # All that follows the name of a watched program is that program's.
    app.command(context_settings={"allow_interspersed_args": command is not verify.watch})(_for_typer(command))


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
        interrupts.raise_on_signals()
        app(prog_name="llama-harness")
    except SystemExit as ending:
        return ending.code
    except OSError as error:
        print_error(host_error(error))
        return Exit.PREREQUISITE
    except (Exception, KeyboardInterrupt) as error:
        if interrupts.is_interrupt(error):
            return Exit.INTERRUPTED
        trace = hide_logins(traceback.format_exc())
        print(f"{trace}This is a bug in llama-harness. Please report it.", file=sys.stderr)
        return Exit.BUG
    return Exit.PASS
