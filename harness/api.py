"""The functions that `harness` offers to other programs. Each imports what only it needs, so `explain` starts fast."""

import gzip
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from harness.commands.explain import explain_log
from harness.errors import HarnessError, UsageError
from harness.recipe.for_commands import load_expectations
from harness.recipe.load import StrPath, artifact_overrides, load_recipe, with_bin_dir
from harness.schema.model import ModelIdentity
from harness.schema.recipe import Recipe
from harness.schema.record import Difference, Record
from harness.schema.results import Explanation
from harness.system import logfile
from harness.system.progress import SILENT

if TYPE_CHECKING:
    from harness.schema.matrix import Gate

AnyRecipe = Recipe | StrPath | Mapping[str, Any]


def verify(
    recipe: AnyRecipe = "cpu", *, bin_dir: StrPath | Sequence[StrPath] | None = None, logs: StrPath = "logs"
) -> Record:
    """Build, run and judge a recipe, and write the record to a new folder under `logs`.

    A failure is a record, not an exception: look at `verdict`. Raises `HarnessError` if nothing could be started.
    """
    return _verify(recipe, bin_dir, logs)


def _verify(
    recipe: AnyRecipe, bin_dir: StrPath | Sequence[StrPath] | None, logs: StrPath, keep: bool = False
) -> Record:
    from harness.commands.verify import verify as run_verify

    load = partial(load_recipe, overrides=artifact_overrides(bin_dir=bin_dir))
    if isinstance(recipe, Mapping):
        recipe = load(recipe)
    elif bin_dir is not None and isinstance(recipe, Recipe):
        recipe = with_bin_dir(recipe, bin_dir)
    return run_verify(recipe, Path(logs), SILENT, load=load, keep_serving=keep)


@contextmanager
def serve(
    recipe: AnyRecipe = "cpu", *, bin_dir: StrPath | Sequence[StrPath] | None = None, logs: StrPath = "logs"
) -> Iterator[str]:
    """Verify a recipe with its llama-server, yield that server's URL, and then stop it.

    Raises `HarnessError` unless every check passes.
    """
    from harness.checks.other_run import outcome_of_run
    from harness.system.process import stopped_afterwards

    record = _verify(recipe, bin_dir, logs, keep=True)
    server = record.server
    with stopped_afterwards(server.pid) if server and server.pid else nullcontext():
        if not (server and record.verdict == "pass"):
            doubts = outcome_of_run(record).doubt or ""
            why, hint = (record.failure.summary, f"{record.failure.hint} ") if record.failure else (doubts, "")
            error = HarnessError(f"the server was not verified: {why}", f"{hint}See {Path(logs, record.id)}.")
            error.exit_code = record.exit_code or error.exit_code
            raise error
        yield server.url


def check_server(
    url: str,
    *,
    model: StrPath | None = None,
    recipe: StrPath | Mapping[str, Any] | None = None,
    log: StrPath | None = None,
    expect: str | None = None,
    pin: str | None = None,
    api_key: str | None = None,
    no_placement: bool = False,
    no_identity: bool = False,
    deep: bool = False,
    soak: str | float | None = None,
    overrides: Iterable[str] = (),
    logs: StrPath = "logs",
) -> Record:
    """Check a llama-server that already runs. The keywords are the flags of `check-server`."""
    from harness.commands.check_server import Asked
    from harness.commands.check_server import check_server as run_check

    changes = [*overrides, *["witnesses.arithmetic=on"] * deep, *([f"server.soak.duration={soak}"] if soak else ())]
    named, key = os.fspath(model) if model else None, api_key or os.environ.get("LLAMA_API_KEY")
    asked = Asked(url, recipe, named, pin, expect, changes, Path(log) if log else None, no_placement, no_identity, key)
    return run_check(asked, Path(logs), SILENT)


def gate(
    matrix: StrPath | None = None,
    *,
    pin: str | None = None,
    at: str = "",
    source: str | None = None,
    max_age: float | None = None,
    trust: StrPath | Sequence[StrPath] = (),
    logs: StrPath | Sequence[StrPath] = "logs",
) -> "Gate":
    """Whether every required cell of a matrix has a passing record. The keywords are the flags of `gate`."""
    from harness.release.gate import GateOptions, MatrixChoice
    from harness.release.gate import gate as run_gate

    choice = MatrixChoice(os.fspath(matrix) if matrix else None, pin, source, at)
    return run_gate(choice, GateOptions(_paths(logs), max_age, _paths(trust)), SILENT)


def _paths(given: StrPath | Sequence[StrPath]) -> list[Path]:
    return list(map(Path, [given] if isinstance(given, str | os.PathLike) else given))


def diff(a: Record | StrPath, b: Record | StrPath) -> tuple[Difference, ...]:
    """What changed between two runs, the important things first. Each is a `Record`, its file or its folder."""
    from harness.records import diff as records

    return records.diff(*(each if isinstance(each, Record) else records.load_to_compare(Path(each)) for each in (a, b)))


def explain(
    log: StrPath | BinaryIO, *, expect: str | None = None, backend: str | None = None, overrides: Iterable[str] = ()
) -> Explanation:
    """The `offload`, `failure` and `verdict` that a log shows. The keywords are --expect, --backend and --set."""
    backend = backend and backend.lower()
    expectations = load_expectations(expect, backend, overrides)
    is_path = isinstance(log, str | os.PathLike)
    try:
        with Path(log).open("rb") if isinstance(log, str | os.PathLike) else nullcontext(log) as stream:
            name = Path(stream.name).name if is_path else "-"
            return explain_log(logfile.from_any_stream(stream, name), expectations, backend)
    except gzip.BadGzipFile as error:
        raise UsageError(f"the gzipped log is damaged: {error}", "Copy it again: its end may hold a failure.") from None
    except OSError as error:
        raise UsageError(f"{log}: {error.strerror}", "Give a log file, or - for standard input.") from None


def inspect_model(path: StrPath) -> ModelIdentity:
    """The identity of a GGUF, or of `canary`. Raises `HarnessError` if it is missing or damaged."""
    from harness.models.gguf_file import open_model

    return open_model(os.fspath(path)).identity
