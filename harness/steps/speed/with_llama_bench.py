"""Rows from llama-bench, one process for each."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.analysis.speed import NAME
from harness.checks.outcome import failed
from harness.checks.process import judge_death, judge_where
from harness.models.gguf_file import Model
from harness.parsers.llama_bench import read_result
from harness.parsers.llama_log import read_facts
from harness.programs import llama_bench
from harness.programs.flags.to_settings import flags_to_settings
from harness.records.recorder import Attempt
from harness.schema.build import BENCH
from harness.schema.recipe import Recipe
from harness.schema.speed import Row, SpeedTest
from harness.steps.run_model import Rig
from harness.steps.speed.rows import Ledger, TimedProcess, without_secrets
from harness.system import host, logfile, process


def prepared(attempt: Attempt, recipe: Recipe, rig: Rig) -> Recipe:
    recipe = recipe.model_copy(update={"run": flags_to_settings(recipe.run, rig.flags)})
    if lacking := llama_bench.left_out(without_secrets(attempt, recipe.run), rig.flags, rig.flags_of(BENCH)):
        attempt.notice(f"{BENCH} cannot be given {shlex.join(lacking)}. Its rows are measured without.")
    return recipe


def row(ledger: Ledger, run: TimedProcess, work: SpeedTest, repetitions: int) -> Row:
    recipe, rig, log, memory = run.recipe, run.rig, run.log, host.usable_memory()
    flags = rig.flags, rig.flags_of(BENCH)
    with _without_commas(ledger.model) as path, log.open("wb") as stderr, run.monitor() as monitor:
        argv = (str(rig.binaries.program(BENCH)), *llama_bench.bench_arguments(recipe, path, work, repetitions, *flags))
        done = process.run(
            argv,
            env=rig.box.env,
            cwd=rig.box.cwd,
            timeout=recipe.run.timeout,
            log=log.with_suffix(".out"),
            stderr=stderr,
            started=monitor.follow,
        )
    facts, printed = read_facts(logfile.from_file(log), "text"), read_result(done.output)
    found = {
        **(printed.conditions() if printed else {}),
        "context": work.depth + work.tokens,
        "cache_use": "the depth is in the KV cache, and nothing else",
        "seed": "llama-bench's own, which is fixed",
        "output_policy": "random tokens; no sampling",
    }
    run = replace(
        run,
        recipe=recipe.model_copy(update={"run": llama_bench.applied(recipe.run, *flags)}),
        argv=argv,
        offload=ledger.placement(facts, is_text=True),
        found=found,
        not_applied=llama_bench.left_out(without_secrets(ledger.attempt, recipe.run), *flags),
    )
    if done.stopped:
        outcome = failed(NAME, "timeout", f"{BENCH} did not end within {recipe.run.timeout} s", "Raise run.timeout.")
    elif done.status:
        outcome = judge_death(BENCH, done.status, facts, memory)
    elif not (printed and printed.is_of(work, repetitions)):
        outcome = failed(NAME, "output", f"{BENCH} did not print the one row that was asked for", f"See {log.name}.")
    else:
        samples = [work.tokens * 1e9 / nanoseconds for nanoseconds in printed.samples_ns]
        return ledger.keep(run, work, judge_where(recipe, run.offload), monitor.usage, samples)
    return ledger.keep(run, work, outcome, monitor.usage)


@contextmanager
def _without_commas(model: Model) -> Iterator[Path]:
    """llama-bench takes a comma in a path for a list of models."""
    if "," not in str(model.path):
        yield model.path
        return
    with TemporaryDirectory(prefix="llama-harness-") as folder:
        links = [Path(folder, path.name.replace(",", "-")) for path in model.paths]
        for link, path in zip(links, model.paths, strict=True):
            link.symlink_to(path)
        yield links[0]
