"""Run the canary, whose right answer is known: beside a user's model, on each device, and without flash attention."""

from collections.abc import Callable
from functools import partial

from harness.features.run.checks import each_device
from harness.features.run.checks.canary import NO_FLASH_ATTENTION, canary_recipe, on_one_device, without_flash_attention
from harness.features.run.steps import run_cli
from harness.models.gguf_file import open_model
from harness.processes.context import Context, Parts, Step
from harness.schema.recipe import CANARY, Recipe


def _run(name: str, title: str, recipe_from: Callable[[Recipe], Recipe], context: Context) -> Parts:
    with context.progress.step(title):
        run_cli(context.with_recipe(recipe_from(context.recipe), open_model(CANARY)), name)
    yield None


def _run_on_each_device(context: Context) -> Parts:
    canary = open_model(CANARY)
    for device in each_device.devices_of_the_run(context.folder):
        alone = context.with_recipe(on_one_device(context.recipe, device), canary)
        with context.progress.step(f"Running the canary on {device}"):
            run_cli(alone, each_device.process_name(device))
        outcome = each_device.check_device(context.folder, device)
        if outcome and outcome.failure and outcome.failure.class_ == "timeout":
            break  # a driver that hangs would use up run.timeout for each device
    yield None


RUN_ON_EACH_DEVICE = Step((each_device.NAME,), _run_on_each_device)
RUN_CANARY = Step((CANARY,), partial(_run, CANARY, "Running the canary", canary_recipe))
RUN_WITHOUT_FLASH_ATTENTION = Step(
    (NO_FLASH_ATTENTION,),
    partial(_run, NO_FLASH_ATTENTION, "Running the canary without flash attention", without_flash_attention),
)
