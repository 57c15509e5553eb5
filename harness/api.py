"""The functions that `harness` offers to other programs. Each imports what only it needs, so `explain` starts fast."""

import gzip
import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import BinaryIO

from harness.commands.explain import explain_log
from harness.errors import UsageError
from harness.recipe.for_commands import load_expectations
from harness.recipe.load import StrPath, artifact_overrides, load_recipe, with_bin_dir
from harness.schema.model import ModelIdentity
from harness.schema.recipe import Recipe
from harness.schema.record import Record
from harness.schema.results import Explanation
from harness.system import logfile
from harness.system.progress import SILENT


def verify(
    recipe: Recipe | StrPath = "cpu", *, bin_dir: StrPath | Sequence[StrPath] | None = None, logs: StrPath = "logs"
) -> Record:
    """Build, run and judge a recipe, and write the record to a new folder under `logs`.

    A failure is a record, not an exception: look at `verdict`. Raises `HarnessError` if nothing could be started.
    """
    from harness.commands.verify import verify as run_verify

    if bin_dir is not None and isinstance(recipe, Recipe):
        recipe = with_bin_dir(recipe, bin_dir)
    load = partial(load_recipe, overrides=artifact_overrides(bin_dir=bin_dir))
    return run_verify(recipe, Path(logs), SILENT, load=load)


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
