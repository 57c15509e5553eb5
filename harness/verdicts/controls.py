"""The controls of `self-test`: runs of the canary that must each fail in one way."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from harness.backends import BACKENDS
from harness.checks.evidence import Evidence
from harness.features.arithmetic.checks import logits as arithmetic
from harness.features.run.checks.canary import on_devices
from harness.schema.observation import ComparedLogits
from harness.schema.printed import Distance, Trial, TrialResult
from harness.schema.recipe import CANARY_REPLY, ModelSettings, Recipe, Witnesses
from harness.schema.record import Record
from harness.schema.results import FailureClass

RECIPE, HIDDEN = "recipe", "devices-hidden"
_TENSOR = "blk.1.ffn_down.weight"


class Control(NamedTuple):
    name: str
    class_: FailureClass
    check: str
    """The check that must fail."""
    change: Callable[[Recipe, str], Recipe]
    """Takes the canary's recipe, and the path of a damaged canary."""
    shows: Callable[[Record], bool]
    """Whether the record shows the planted fault, and not another one."""
    exemption: Callable[[Recipe], str | None] = lambda recipe: None
    """Why the control does not apply to a recipe."""


def _with_run(recipe: Recipe, *args: str, **changes: object) -> Recipe:
    return recipe.model_copy(update={"run": recipe.run.changed({"args": (*recipe.run.args, *args), **changes})})


def _hidden(recipe: Recipe, _: str) -> Recipe:
    return _with_run(recipe, **{f"env.{name}": value for name, value in BACKENDS[recipe.backend].hiding.items()})


def _damaged(recipe: Recipe, path: str) -> Recipe:
    expect = recipe.expect.model_copy(update={"reply": CANARY_REPLY})
    return recipe.model_copy(update={"model": ModelSettings(path=path), "expect": expect})


def _without_devices(recipe: Recipe) -> str | None:
    return "the recipe uses no device" if recipe.expected_offload == "none" else None


def _cannot_hide(recipe: Recipe) -> str | None:
    cannot = None if BACKENDS[recipe.backend].hiding else f"no variable hides a {recipe.backend} device"
    return _without_devices(recipe) or cannot


def _allows_host_weights(recipe: Recipe) -> str | None:
    is_partial = recipe.expected_offload == "partial"
    return _without_devices(recipe) or ("the recipe expects a partial offload" if is_partial else None)


def _allows_host_cache(recipe: Recipe) -> str | None:
    return _allows_host_weights(recipe) or ("the recipe allows it" if recipe.expect.host_kv_cache else None)


def _leaves_on_host(record: Record, layers: int) -> bool:
    found = record.offload
    return found.placement == "partial" and found.layers.placed == (found.layers.total or 0) - layers


CONTROLS = (
    Control(
        HIDDEN,
        "device",
        "placement",
        _hidden,
        lambda record: not record.build or record.offload.backend != record.build.backend,
        _cannot_hide,
    ),
    Control(
        "dev-none",
        "placement",
        "placement",
        lambda recipe, _: _with_run(recipe, "-dev", "none"),
        lambda record: record.offload.placement == "none",
        _without_devices,
    ),
    Control(
        "one-layer",
        "placement",
        "placement",
        lambda recipe, _: _with_run(recipe, gpu_layers=1),
        lambda record: (record.offload.placement, record.offload.layers.placed) == ("partial", 1),
        _allows_host_weights,
    ),
    Control(
        "tensor-on-cpu",
        "placement",
        "placement",
        lambda recipe, _: _with_run(recipe, "-ot", f"{_TENSOR}=CPU"),
        lambda record: _leaves_on_host(record, layers=1),
        _allows_host_weights,
    ),
    Control(
        "kv-cache-on-host",
        "placement",
        "placement",
        lambda recipe, _: _with_run(recipe, "-nkvo"),
        lambda record: (record.offload.placement, record.offload.kv_cache) == ("full", "host"),
        _allows_host_cache,
    ),
    Control(
        "damaged-canary",
        "output",
        "reply",
        _damaged,
        lambda record: all(each.status != "fail" or each.name == "reply" for each in record.checks),
    ),
)


def control_recipe(control: Control, recipe: Recipe, devices: tuple[str, ...], damaged: str) -> Recipe:
    """Return the canary's recipe with the control's fault. It uses the first of the recipe's `devices` alone."""
    canary = on_devices(recipe).model_copy(
        update={"witnesses": Witnesses(arithmetic="off"), "server": None, "bench": None, "compare": None}
    )
    chooses_devices = control.name in (HIDDEN, "dev-none")
    return control.change(canary if chooses_devices else _with_run(canary, devices=devices[:1]), damaged)


def skipped(control: Control, result: TrialResult, why: str) -> Trial:
    return Trial(name=control.name, expected=f"fail: {control.class_}", result=result, detail=why)


def judge_control(control: Control, record: Record) -> Trial:
    result: TrialResult = "inconclusive" if record.verdict == "inconclusive" else "wrong"
    if record.failure and record.failure.class_ == control.class_ and control.shows(record):
        # Without any device, SYCL ends the program, where the other backends go on with the CPU.
        checks = (control.check, "run") if control.class_ == "device" else (control.check,)
        if any(each.status == "fail" and each.name in checks for each in record.checks):
            result = "as expected"
    return skipped(control, result, _describe(record)).model_copy(update={"record": record.id})


def judge_recipe(record: Record) -> Trial:
    results: dict[str, TrialResult] = {"pass": "as expected", "fail": "wrong", "inconclusive": "inconclusive"}
    return Trial(
        name=RECIPE, expected="pass", result=results[record.verdict], detail=_describe(record), record=record.id
    )


def _describe(record: Record) -> str:
    if record.failure:
        return f"{record.failure.class_}: {record.failure.summary}"
    doubts = [each.detail for each in record.checks if each.status == "inconclusive"]
    return "; ".join(doubts) or f"it passed, with placement {record.offload.placement}"


def distances(evidence: Evidence) -> Iterator[Distance]:
    for name in (arithmetic.QUICK, arithmetic.OBSERVED):
        compared = evidence.read(name, ComparedLogits)
        for case in compared.cases if compared else ():
            limits = arithmetic.limits_of(evidence)
            shares = {each: limits.share(case, each) for each in case.errors if each.part not in case.on_host}
            if closest := max(shares, key=shares.__getitem__, default=None):
                yield Distance(
                    case=case.name + " on the CPU" * (case.side == arithmetic.CPU),
                    part=closest.part,
                    error=closest.mean,
                    tolerance=limits.tolerance(case, closest.part),
                    is_within=shares[closest] <= 1,
                )
