"""Run the canary beside a user's model, since only the canary's right answer is known, and without flash attention."""

from collections.abc import Callable
from functools import partial

from harness.checks.canary import NO_FLASH_ATTENTION, canary_recipe, without_flash_attention
from harness.models.gguf_file import open_model
from harness.schema.recipe import CANARY, Recipe
from harness.steps.base import Context, Parts, Step
from harness.steps.run_model import run_cli


def _run(name: str, title: str, recipe_from: Callable[[Recipe], Recipe], context: Context) -> Parts:
    with context.progress.step(title):
        run_cli(context.with_recipe(recipe_from(context.recipe), open_model(CANARY)), name)
    yield None


RUN_CANARY = Step((CANARY,), partial(_run, CANARY, "Running the canary", canary_recipe))
RUN_WITHOUT_FLASH_ATTENTION = Step(
    (NO_FLASH_ATTENTION,),
    partial(_run, NO_FLASH_ATTENTION, "Running the canary without flash attention", without_flash_attention),
)
