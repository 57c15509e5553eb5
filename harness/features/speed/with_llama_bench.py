"""Rows from llama-bench, one process for each."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.features.speed.checks.rows import output_name
from harness.features.speed.rows import TimedProcess, make_row, without_secrets
from harness.models.gguf_file import Model
from harness.parsers.llama_bench import read_result
from harness.processes.context import Context
from harness.processes.runner import run_tool
from harness.programs import llama_bench
from harness.programs.flags import flags_to_settings
from harness.schema.build import BENCH
from harness.schema.model import Workload
from harness.schema.recipe import Recipe
from harness.schema.settings import RunSettings
from harness.schema.speed import Row, SpeedTest


def prepared(context: Context) -> Recipe:
    run = flags_to_settings(context.recipe.run, context.flags)
    if context.workload is not Workload.ENCODER_DECODER and (lacking := _left_out(context, run)):
        context.progress.notice(f"{BENCH} cannot be given {shlex.join(lacking)}. Its rows are measured without.")
    return context.recipe.model_copy(update={"run": run})


def _left_out(context: Context, run: RunSettings) -> list[str]:
    """llama-bench loads one model, and nothing beside it."""
    extras = [each.model.path.name for each in context.extras if not each.is_in_arguments]
    return [*llama_bench.left_out(without_secrets(context, run), context.flags, context.flags_of(BENCH)), *extras]


def row(run: TimedProcess, test: SpeedTest) -> Row:
    context, name = run.context, f"{run.name}.log"
    recipe, flags = context.recipe, (context.flags, context.flags_of(BENCH))
    log = context.folder.path(name)
    with _without_commas(context.model) as path, log.open("wb") as stderr, run.monitor() as monitor:
        arguments = llama_bench.bench_arguments(recipe, path, test, run.repetitions, *flags)
        embeddings = () if context.workload.generates else (flags[1].need("--embeddings"), "1")
        argv = (*context.binaries.command(BENCH), *arguments, *embeddings)
        seen = run_tool(
            context, BENCH, (*arguments, *embeddings), output_name(name), stderr=stderr, started=monitor.follow
        )
    printed = context.folder.parse(output_name(name), read_result)
    found = {
        **(printed.conditions() if printed else {}),
        "context": test.depth + test.tokens,
        "cache_use": "the depth is in the KV cache, and nothing else",
        "seed": "llama-bench's own, which is fixed",
        "output_policy": "random tokens; no sampling",
    }
    left_out = _left_out(context, recipe.run)
    run = replace(run, applied=llama_bench.applied(recipe.run, *flags), not_applied=left_out, argv=argv, found=found)
    return make_row(run, test, monitor.usage, seen.model_copy(update={"model_path": str(path)}))


@contextmanager
def _without_commas(model: Model) -> Iterator[Path]:
    """Yield a path to the model that has no comma, since llama-bench reads a comma as a list of models."""
    if "," not in str(model.path):
        yield model.path
        return
    with TemporaryDirectory(prefix="llama-harness-") as folder:
        links = [Path(folder, path.name.replace(",", "-")) for path in model.paths]
        for link, path in zip(links, model.paths, strict=True):
            link.symlink_to(path)
        yield links[0]
