"""What to change after a placement that was not expected, by what the log shows of its cause."""

from harness.parsers import device_names
from harness.parsers.log_facts import LogFacts
from harness.parsers.wording import worded
from harness.schema.results import Offload


def advice_for(offload: Offload, facts: LogFacts) -> str:
    choose = {"none": _for_none, "partial": _for_partial}.get(offload.placement)
    return worded(choose(facts) if choose else "Expect `full`, or offload fewer layers ({layers}).", facts.program)


def _for_none(facts: LogFacts) -> str:
    names = (*facts.devices, *(name.removesuffix("_Host") for name in facts.pinned_buffers))
    shows_the_start = facts.load.start or facts.no_gpu
    if facts.program != "harness" and shows_the_start and all(map(device_names.is_host, names)):
        if facts.program != "llama.cpp" or facts.no_gpu:
            return "The log names no GPU, so the build has no GPU backend, or that backend found none. {gpu_build}."
        return "The log names no GPU. {no_devices}. Otherwise the build has no GPU backend. {gpu_build}."
    return "{no_devices}."


def _for_partial(facts: LogFacts) -> str:
    load = facts.load
    if load.overridden:
        return "Drop the tensor overrides ({overrides}), or expect `partial`."
    if load.claim and load.total and load.claim.value < load.total:
        return "Set {all_layers}. If that does not fit, use a smaller model or context, or expect `partial`."
    return (
        "Every layer was asked for, and some tensors stayed on the host. Drop any tensor overrides ({overrides}). "
        "Without those, the backend lacks a kernel for their type: use another quantization, such as Q8_0 or Q4_0."
    )
