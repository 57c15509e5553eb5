"""Run the model with the scheduler's dump on, for the operations witness."""

from harness.checks.operations import NAME
from harness.steps.base import Context, Parts, Step
from harness.steps.run_model import run_cli


def _run(context: Context) -> Parts:
    # A separate, short process: the dump is long, and the main run keeps the recipe's conditions.
    recipe = context.recipe
    run = recipe.run.model_copy(update={"args": (*recipe.run.args, "--ignore-eos", "-n", "3")})
    traced = context.with_env({"GGML_SCHED_DEBUG": "2"}).changed(recipe=recipe.model_copy(update={"run": run}))
    with context.progress.step("Tracing the operations"):
        run_cli(traced, NAME)
    yield None


TRACE_OPERATIONS = Step((NAME,), _run)
