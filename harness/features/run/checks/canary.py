"""The canary's runs beside the recipe's own: what they take over from the recipe, and their verdicts."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import pairwise

from harness.checks.evidence import Evidence, process_of, recipe_of
from harness.checks.outcome import Outcome, failed_with, first_failure, passed, undecided
from harness.checks.placement.check import offload_of
from harness.checks.process import check_process
from harness.schema.recipe import CANARY, CANARY_REPLY, Expectations, ModelSettings, Recipe
from harness.schema.run_settings import RunSettings, Switch

NO_FLASH_ATTENTION = "canary.no_flash_attention"

# Flags, each with one value, that choose devices or kernels. Others, such as a LoRA or a grammar, suit one model only.
_PLACING_FLAGS = {"-dev", "--device", "-sm", "--split-mode", "-ts", "--tensor-split", "-mg", "--main-gpu"}
_SHARED_FLAGS = {*_PLACING_FLAGS, "-t", "--threads"}
_SHARED_VARIABLES = {"LLAMA_ARG_DEVICE", "LLAMA_ARG_SPLIT_MODE", "LLAMA_ARG_TENSOR_SPLIT", "LLAMA_ARG_MAIN_GPU"}
_SWITCH_WORDS: dict[str, Switch] = {
    **dict.fromkeys(("off", "disabled", "false", "0"), "off"),
    **dict.fromkeys(("auto", "-1"), "auto"),
}


def canary_recipe(recipe: Recipe) -> Recipe:
    on_device = recipe.expected_offload != "none"
    env = {k: v for k, v in recipe.run.env.items() if k in _SHARED_VARIABLES or not k.startswith("LLAMA_ARG_")}
    run = RunSettings(
        gpu_layers="all" if on_device else 0,
        args=tuple(_only(_SHARED_FLAGS, recipe.run.args)),
        env=env,
        flash_attention=_flash_attention(recipe.run),
        **{name: getattr(recipe.run, name) for name in ("timeout", "devices", "tensor_split", "threads", "emulate")},
    )
    expect = Expectations(
        offload="full" if on_device else "none",
        device=recipe.expect.device,
        software_device=recipe.expect.software_device,
    )
    return recipe.model_copy(update={"model": ModelSettings(), "run": run, "expect": expect})


def without_flash_attention(recipe: Recipe) -> Recipe:
    canary = canary_recipe(recipe)
    return canary.model_copy(update={"run": canary.run.changed({"flash_attention": "off"})})


def without_placing(recipe: Recipe) -> Recipe:
    """Return the canary's recipe, with the choice of devices and their split left to llama.cpp."""
    canary = canary_recipe(recipe)
    args = tuple(_only(_SHARED_FLAGS - _PLACING_FLAGS, canary.run.args))
    env = {name: value for name, value in canary.run.env.items() if name not in _SHARED_VARIABLES}
    run = canary.run.model_copy(update={"args": args, "env": env, "devices": (), "tensor_split": ()})
    return canary.model_copy(update={"run": run})


def on_one_device(recipe: Recipe, device: str) -> Recipe:
    canary = without_placing(recipe)
    return canary.model_copy(update={"run": canary.run.model_copy(update={"devices": (device,)})})


def has_own_split(run: RunSettings) -> bool:
    """Whether the recipe says which share of the weights each device gets."""
    flags = {"-ts", "--tensor-split", "-ot", "--override-tensor"}
    variables = {"LLAMA_ARG_TENSOR_SPLIT", "LLAMA_ARG_OVERRIDE_TENSOR"}
    return bool(run.tensor_split or any(_only(flags, run.args)) or variables & run.env.keys())


def may_change_attention(recipe: Recipe) -> bool:
    """Whether llama.cpp chooses the attention kernels, so that another model may get other ones than the canary."""
    return _flash_attention(recipe.run) in (None, "auto") and not splits_tensors(recipe.run)


def splits_tensors(run: RunSettings) -> bool:
    """Whether the run is tensor-parallel, which llama.cpp allows only with flash attention."""
    given = [value for flag, value in pairwise(run.args) if flag.replace("_", "-") in ("-sm", "--split-mode")]
    return [run.env.get("LLAMA_ARG_SPLIT_MODE"), *given][-1] == "tensor"


def _flash_attention(run: RunSettings) -> Switch | None:
    """Return the setting that llama.cpp ends up with. In old builds the flag has no value, and means on."""
    given = [run.env.get("LLAMA_ARG_FLASH_ATTN"), run.flash_attention]
    given += [value for flag, value in pairwise((*run.args, "on")) if flag.replace("_", "-") in ("-fa", "--flash-attn")]
    last = next(filter(None, reversed(given)), None)
    return _SWITCH_WORDS.get(last, "on") if last else None


def _only(flags: Container[str], args: Sequence[str]) -> Iterator[str]:
    for flag, value in pairwise(args):
        if flag.replace("_", "-") in flags:
            yield from (flag, value)


def check_canary(evidence: Evidence) -> Iterable[Outcome]:
    return filter(None, [check_canary_run(evidence, CANARY, canary_recipe(recipe_of(evidence)), "with the canary")])


def check_without_flash_attention(evidence: Evidence) -> Iterable[Outcome]:
    recipe = without_flash_attention(recipe_of(evidence))
    return filter(None, [check_canary_run(evidence, NO_FLASH_ATTENTION, recipe, "without flash attention")])


def check_canary_run(evidence: Evidence, name: str, recipe: Recipe, when: str) -> Outcome | None:
    if (process := process_of(evidence, name)) is None:
        return None
    outcomes = list(check_process(evidence, name, recipe, is_canary=True))
    if failure := first_failure(outcomes):
        return failed_with(name, failure.model_copy(update={"summary": f"{when}: {failure.summary}"}))
    if doubts := [each.check.detail for each in outcomes if each.check.status == "inconclusive"]:
        return undecided(name, doubts[0])
    return passed(name, f"it said {CANARY_REPLY}, with placement {offload_of(process).placement}")
