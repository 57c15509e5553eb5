"""The canary's runs beside the recipe's own: what they take over from the recipe, and their verdicts."""

from collections.abc import Iterable
from itertools import pairwise

from harness.checks.evidence import Evidence, process_of, recipe_of
from harness.checks.outcome import Outcome, failed_with, passed, worst
from harness.checks.placement.check import offload_of
from harness.checks.process import Wanted, judge_process
from harness.features.run.checks.reply import check_reply
from harness.llama_flags import FLASH_ATTENTION, OVERRIDE_TENSOR, SPLIT_MODE, TENSOR_SPLIT, VARIABLE, Effect, has_effect
from harness.schema.build import SERVER
from harness.schema.model import Workload
from harness.schema.recipe import CANARY, CANARY_REPLY, Expectations, ModelSettings, Recipe
from harness.schema.settings import RunSettings, Switch

NO_FLASH_ATTENTION, SERVED = "canary.no_flash_attention", "canary.server"

_SWITCH_WORDS: dict[str, Switch] = {
    **dict.fromkeys(("off", "disabled", "false", "0"), "off"),
    **dict.fromkeys(("auto", "-1"), "auto"),
}


def canary_recipe(recipe: Recipe, shared: tuple[Effect, ...] = ("places", "threads")) -> Recipe:
    """It takes over the flags that choose devices or kernels. Others, such as a LoRA or a grammar, suit one model."""
    on_device, given = recipe.expected_offload != "none", recipe.run
    run = RunSettings(
        gpu_layers="all" if on_device else 0,
        args=tuple(word for pair in pairwise(given.args) if has_effect(pair[0], *shared) for word in pair),
        env={name: value for name, value in given.env.items() if VARIABLE not in name or has_effect(name, *shared)},
        flash_attention=_flash_attention(recipe.run),
        **{name: getattr(recipe.run, name) for name in ("timeout", "devices", "tensor_split", "threads", "emulate")},
    )
    expect = Expectations(
        offload="full" if on_device else "none",
        device=recipe.expect.device,
        software_device=recipe.expect.software_device,
    )
    return recipe.model_copy(update={"model": ModelSettings(), "run": run, "expect": expect, "server": None})


def without_flash_attention(recipe: Recipe) -> Recipe:
    return canary_recipe(recipe).with_run(flash_attention="off")


def on_devices(recipe: Recipe, *devices: str) -> Recipe:
    """Return the canary's recipe for these devices. Without any, llama.cpp chooses them and their split."""
    return canary_recipe(recipe, ("threads",)).with_run(devices=devices, tensor_split=())


def has_own_split(run: RunSettings) -> bool:
    """Whether the recipe says which share of the weights each device gets."""
    return bool(run.tensor_split or any(flag.values(run.args, run.env) for flag in (TENSOR_SPLIT, OVERRIDE_TENSOR)))


def may_change_attention(recipe: Recipe) -> bool:
    """Whether llama.cpp chooses the attention kernels, so that another model may get other ones than the canary."""
    return _flash_attention(recipe.run) in (None, "auto") and not splits_tensors(recipe.run)


def splits_tensors(run: RunSettings) -> bool:
    """Whether the run is tensor-parallel, which llama.cpp allows only with flash attention."""
    return SPLIT_MODE.values(run.args, run.env)[-1:] == ["tensor"]


def _flash_attention(run: RunSettings) -> Switch | None:
    """Return the setting that llama.cpp ends up with. In old builds the flag has no value, and means on."""
    given = [
        *FLASH_ATTENTION.values((), run.env),
        *filter(None, [run.flash_attention]),
        *FLASH_ATTENTION.values(run.args),
    ]
    return _SWITCH_WORDS.get(given[-1], "on") if given else None


def check_canary(evidence: Evidence) -> Iterable[Outcome]:
    return filter(None, [check_canary_run(evidence, CANARY, canary_recipe(recipe_of(evidence)), "with the canary")])


def check_without_flash_attention(evidence: Evidence) -> Iterable[Outcome]:
    recipe = without_flash_attention(recipe_of(evidence))
    return filter(None, [check_canary_run(evidence, NO_FLASH_ATTENTION, recipe, "without flash attention")])


def check_served(evidence: Evidence) -> Iterable[Outcome]:
    return filter(None, [check_canary_run(evidence, SERVED, canary_recipe(recipe_of(evidence)), f"through {SERVER}")])


def check_canary_run(evidence: Evidence, name: str, recipe: Recipe, when: str) -> Outcome | None:
    if (process := process_of(evidence, name)) is None:
        return None
    found = evidence.reuse(judge_process, process, Wanted.by(recipe, "canary", evidence.record))
    if (against := worst([*found.values(), check_reply(process, recipe, Workload.CHAT)])) is None:
        return passed(name, f"it said {CANARY_REPLY}, with placement {evidence.reuse(offload_of, process).placement}")
    failure = against.about(when).failure
    return failed_with(name, failure) if failure else against.named(name)
