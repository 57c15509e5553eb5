"""The canary's run beside a user's model: what it takes over from the recipe, and its verdict."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from harness.checks.evidence import Evidence, process_of, recipe_of
from harness.checks.outcome import Outcome, failed_with, first_failure, passed, undecided
from harness.checks.placement.check import offload_of
from harness.checks.process import check_process
from harness.schema.recipe import CANARY, CANARY_REPLY, Expectations, ModelSettings, Recipe
from harness.schema.run_settings import RunSettings

# Flags, each with one value, that choose devices or kernels. Others, such as a LoRA or a grammar, suit one model only.
_SHARED_FLAGS = {
    "-dev",
    "--device",
    "-sm",
    "--split-mode",
    "-ts",
    "--tensor-split",
    "-mg",
    "--main-gpu",
    "-t",
    "--threads",
}
_SHARED_VARIABLES = {"LLAMA_ARG_DEVICE", "LLAMA_ARG_SPLIT_MODE", "LLAMA_ARG_TENSOR_SPLIT", "LLAMA_ARG_MAIN_GPU"}


def canary_recipe(recipe: Recipe) -> Recipe:
    on_device = recipe.expected_offload != "none"
    env = {k: v for k, v in recipe.run.env.items() if k in _SHARED_VARIABLES or not k.startswith("LLAMA_ARG_")}
    run = RunSettings(
        gpu_layers="all" if on_device else 0,
        args=tuple(_shared(recipe.run.args)),
        env=env,
        **{name: getattr(recipe.run, name) for name in ("timeout", "devices", "tensor_split", "threads")},
    )
    expect = Expectations(
        offload="full" if on_device else "none",
        device=recipe.expect.device,
        software_device=recipe.expect.software_device,
    )
    return recipe.model_copy(update={"model": ModelSettings(), "run": run, "expect": expect})


def _shared(args: Sequence[str]) -> Iterator[str]:
    for flag, value in pairwise(args):
        if flag.replace("_", "-") in _SHARED_FLAGS:
            yield from (flag, value)


def check_canary(evidence: Evidence) -> Iterator[Outcome]:
    if (process := process_of(evidence, CANARY)) is None:
        return
    outcomes = list(check_process(evidence, CANARY, canary_recipe(recipe_of(evidence))))
    if failure := first_failure(outcomes):
        yield failed_with(CANARY, failure.model_copy(update={"summary": f"with the canary: {failure.summary}"}))
    elif doubts := [each.check.detail for each in outcomes if each.check.status == "inconclusive"]:
        yield undecided(CANARY, doubts[0])
    else:
        yield passed(CANARY, f"it said {CANARY_REPLY}, with placement {offload_of(process).placement}")
