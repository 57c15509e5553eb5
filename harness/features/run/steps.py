"""Have the model do its workload, and run the canary, whose right answer is known."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from harness.checks.evidence import RUN, Process, process_of
from harness.checks.operations import has_traced_graphs
from harness.checks.placement.check import offload_of
from harness.features.run.checks import OPERATIONS, canary, each_device
from harness.features.run.checks.each_device import devices_in_use
from harness.models.gguf_file import open_model
from harness.parsers.cpu_features import read_cpu_features
from harness.processes import runner
from harness.processes.context import Context, Parts, Step
from harness.recipe.system_config import check_system_config
from harness.schema.build import SERVER
from harness.schema.recipe import CANARY, CANARY_REPLY, Recipe
from harness.schema.record import Run
from harness.system import environment, files

# A block keeps its other matrices, and so its device keeps some weights.
_MOVABLE = re.compile(r"\.(ffn_(gate|up|down)|attn_[qkv])\.")


def _run_model(context: Context) -> Parts:
    settings, config = context.recipe.run, check_system_config(context.recipe)
    inputs = _hash_named_files([*settings.args, *settings.env.values(), *map(str, config.files if config else ())])
    with context.progress.step(f"Running {context.model.identity.filename}"):
        ran = runner.run(context, RUN)
        if overrides := _overrides_for_idle_devices(context, ran.process):
            ran = runner.run(context.with_run("--override-tensor", overrides), RUN)
    yield Run(
        argv=ran.argv,
        env=environment.for_record(context.box.env, settings.env),
        removed_env=tuple(environment.hidden_inputs(settings.env)),
        inputs=inputs,
        cpu_features=context.folder.parse(f"{RUN}.log", read_cpu_features),
        # These four are filled in from the evidence.
        tokens=0,
        reply="",
        thinking="",
        timings={},
    )


def _overrides_for_idle_devices(context: Context, process: Process) -> str:
    """The canary has five layers. Return the overrides that give one of its matrices to each device without any."""
    recipe = context.recipe
    if recipe.model.path != CANARY or process.observation.status != 0 or process.missing:
        return ""
    offload = offload_of(process)
    if (offload.placement, offload.backend, process.observation.reply) != ("full", recipe.backend, CANARY_REPLY):
        return ""  # a failure must stay in the evidence
    idle = [name for name in devices_in_use(process, recipe) if name not in {each.name for each in offload.devices}]
    matrices = filter(_MOVABLE.search, context.model.tensor_names)
    return ",".join(f"{re.escape(matrix)}={device}" for matrix, device in zip(matrices, idle, strict=False))


def _hash_named_files(values: Iterable[str]) -> dict[str, str]:
    """Hash adapters, draft models and the like. llama.cpp takes them as `FILE:SCALE,FILE`."""
    words = {word for value in values for word in (value, *re.split("[,:]", value)) if word.startswith("/")}
    return {
        word: files.sha256(Path(word)) for word in sorted(words) if os.access(word, os.R_OK) and Path(word).is_file()
    }


def _canary_step(name: str, how: str, recipe_from: Callable[[Recipe], Recipe], through: str | None = None) -> Step:
    def run(context: Context) -> Parts:
        own = context.with_recipe(recipe_from(context.recipe), open_model(CANARY)).changed(through=through)
        with context.progress.step(f"Running the canary{how}"):
            runner.run(own, name)
        yield None

    return Step((name,), run)


def _run_on_each_device(context: Context) -> Parts:
    for device in each_device.devices_of_the_run(context.folder):
        alone = context.with_recipe(canary.on_devices(context.recipe, device), open_model(CANARY))
        with context.progress.step(f"Running the canary on {device}"):
            runner.run(alone, each_device.process_name(device))
        outcome = each_device.check_device(context.folder, device)
        if outcome and outcome.failure and outcome.failure.class_ == "timeout":
            break  # a driver that hangs would use up run.timeout for each device
    yield None


def _list_operations(context: Context) -> Parts:
    """Without a trace, a short second process dumps the scheduler's graph. The main run keeps its conditions."""
    if not has_traced_graphs(process_of(context.folder, RUN)):
        dumping = context.with_env({"GGML_SCHED_DEBUG": "2"}).with_run("--ignore-eos", "-n", "3", tokens=3)
        with context.progress.step("Listing the operations"):
            runner.run(dumping, OPERATIONS, trace=False)
        yield None


STEPS = (
    Step((RUN,), _run_model),
    _canary_step(CANARY, "", canary.canary_recipe),
    Step((each_device.NAME,), _run_on_each_device),
    _canary_step(canary.NO_FLASH_ATTENTION, " without flash attention", canary.without_flash_attention),
    _canary_step(canary.SERVED, f" through {SERVER}", canary.canary_recipe, SERVER),
    Step((OPERATIONS,), _list_operations),
)
