"""Run the model with the scheduler's dump on, for the operations witness of a run that has no trace."""

from harness.checks.evidence import process_of
from harness.checks.operations import NAME, has_traced_graphs
from harness.checks.process import RUN
from harness.features.run.steps import run_cli
from harness.processes.context import Context, Parts, Step


def _run(context: Context) -> Parts:
    if has_traced_graphs(process_of(context.folder, RUN)):
        return
    # A separate, short process: the dump is long, and the main run keeps the recipe's conditions.
    recipe = context.recipe
    run = recipe.run.model_copy(update={"args": (*recipe.run.args, "--ignore-eos", "-n", "3"), "tokens": 3})
    dumping = context.with_env({"GGML_SCHED_DEBUG": "2"}).changed(recipe=recipe.model_copy(update={"run": run}))
    with context.progress.step("Listing the operations"):
        run_cli(dumping, NAME, trace=False)
    yield None


TRACE_OPERATIONS = Step((NAME,), _run)
