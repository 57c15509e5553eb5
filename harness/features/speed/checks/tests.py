"""A measured speed with its conditions: a row of the `bench` part of a record."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from harness.llama_flags import OVERRIDE_TENSOR
from harness.schema.model import Workload
from harness.schema.recipe import Recipe
from harness.schema.settings import BenchSettings, Decode, Prefill
from harness.schema.speed import Percentiles, Row, SpeedTest


def speed_tests(bench: BenchSettings) -> list[SpeedTest]:
    if load := bench.server:
        return [SpeedTest(test="server", tokens=load.tokens, depth=load.prompt_tokens, callers=n) for n in load.callers]
    return [
        *(SpeedTest(test="prefill", tokens=bench.prefill.tokens, depth=depth) for depth in bench.prefill.depths),
        *(SpeedTest(test="decode", tokens=bench.decode.tokens, depth=depth) for depth in bench.decode.depths),
    ]


def fitted_to(bench: BenchSettings, workload: Workload, longest: int) -> BenchSettings:
    """An encoder reads one whole input of at most `longest` tokens, so its tests have no depth.

    Beside a decoder, the encoder is not timed: the time that llama-completion prints for the prompt leaves it out.
    """
    if workload.generates and workload is not Workload.ENCODER_DECODER:
        return bench
    has_prefill = bench.prefill.depths and not workload.generates
    prefill = Prefill(tokens=min(bench.prefill.tokens, longest), depths=(0,) if has_prefill else ())
    decode = Decode(tokens=bench.decode.tokens, depths=(0,) if bench.decode.depths and workload.generates else ())
    return bench.model_copy(update={"prefill": prefill, "decode": decode})


def hardware_of(rows: Sequence[Row]) -> str:
    return " and ".join(dict.fromkeys(row.conditions["hardware"] for row in rows if row.tokens_per_second)) or "nothing"


def percentiles(samples: Sequence[float]) -> Percentiles:
    cuts = statistics.quantiles([*samples] * (2 if len(samples) == 1 else 1), n=100, method="inclusive")
    p50, p90, p99 = (round(cuts[percent - 1], 2) for percent in (50, 90, 99))
    return Percentiles(p50=p50, p90=p90, p99=p99, samples=tuple(round(each, 2) for each in samples))


def varied_recipe(recipe: Recipe, changes: Mapping[str, str], layers: int, has_experts: bool) -> Recipe:
    """Varying the layers or the experts asks for another placement. Nothing else excuses one."""
    run, expect = recipe.run.changed(dict(changes)), recipe.expect
    if not recipe.has_devices or run.gpu_layers == "auto" or not {"gpu_layers", "cpu_moe"} & set(changes):
        return recipe.model_copy(update={"run": run})
    overridden = OVERRIDE_TENSOR.values(run.args)
    whole = run.gpu_layers == "all" or run.gpu_layers >= layers
    partly = not whole or (run.cpu_moe and has_experts) or (overridden and expect.offload == "partial")
    update = {"offload": "partial" if partly else "full", "min_layers": None, "min_devices": None}
    update |= {"offload": "none", "device": None} if run.gpu_layers == 0 else {}
    return recipe.model_copy(update={"run": run, "expect": expect.model_copy(update=update)})


def differences(pairs: Iterable[Sequence[Mapping[str, str]]]) -> dict[str, tuple[str | None, str | None]]:
    """Each condition that differs within some pair, with its values in the first such pair."""
    found: dict[str, tuple[str | None, str | None]] = {}
    for first, second in pairs:
        for name in (*first, *second):
            if first.get(name) != second.get(name):
                found.setdefault(name, (first.get(name), second.get(name)))
    return found
