"""Run the canary beside a user's model, since only the canary's right answer is known."""

from dataclasses import replace

from harness.checks.canary import canary_recipe
from harness.models.gguf_file import open_model
from harness.schema.recipe import CANARY
from harness.steps.base import Context, Parts, Step
from harness.steps.run_model import run_cli


def _run(context: Context) -> Parts:
    recipe = canary_recipe(context.recipe)
    dropped = context.recipe.run.env.keys() - recipe.run.env.keys()
    box = replace(context.box, env={name: value for name, value in context.box.env.items() if name not in dropped})
    with context.progress.step("Running the canary"):
        run_cli(context.changed(recipe=recipe, model=open_model(CANARY), box=box), CANARY)
    yield None


RUN_CANARY = Step((CANARY,), _run)
