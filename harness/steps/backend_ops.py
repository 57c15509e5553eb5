"""Run llama.cpp's own tests of its kernels."""

from harness.features.arithmetic.checks.backend_ops import NAME, tests_wanted
from harness.processes.context import Context, Parts, Step
from harness.schema.build import BACKEND_OPS
from harness.schema.observation import BackendOps
from harness.schema.recipe import Recipe
from harness.system import process


def run_kernel_tests(recipe: Recipe) -> Step:
    return Step((NAME,), _run, (BACKEND_OPS,) if recipe.witnesses.backend_ops else ())


def _run(context: Context) -> Parts:
    tests = tests_wanted(context.folder) if BACKEND_OPS in context.binaries.build.files else {}
    context.folder.write(NAME, BackendOps(statuses={log: _test(context, log, *test) for log, test in tests.items()}))
    yield None


def _test(context: Context, log: str, device: str, operation: str) -> int | None:
    chosen = () if operation == "ALL" else ("-o", operation)
    argv: process.Argv = [*context.binaries.command(BACKEND_OPS), "test", "-b", device, *chosen]
    with context.progress.step(f"Running {BACKEND_OPS} for {operation} on {device}"):
        done = context.run(argv, log)
    return None if done.stopped else done.status
