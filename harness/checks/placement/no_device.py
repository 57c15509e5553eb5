"""Why no weights are on the backend that was wanted. llama.cpp then runs elsewhere, and exits 0."""

from harness.backends import BACKENDS
from harness.checks.evidence import Process
from harness.checks.outcome import Outcome, failed, failed_with
from harness.checks.placement.expectations import only_software
from harness.parsers import device_names
from harness.schema.recipe import Expectations
from harness.schema.results import Offload


def missed_backend(expect: Expectations, backend: str | None, offload: Offload) -> bool:
    """Whether weights are wanted on a backend, and are known to be elsewhere."""
    return (
        expect.offload != "none"
        and bool(backend and offload.backend)
        and backend not in str(offload.backend).split("+")
    )


def judge_no_device(process: Process, expect: Expectations, backend: str | None, offload: Offload) -> Outcome | None:
    """Return a `device` failure if the program lists no device of the backend, or logs that its driver failed."""
    seen, facts = process.observation, process.log
    if seen.listed_devices is not None and backend and missed_backend(expect, backend, offload):
        is_listed = any(device_names.backend_of(*device) == backend for device in seen.listed_devices.items())
        return None if is_listed else _not_listed(process, backend, offload)
    # A build with several backends may lack one driver and run on another.
    if backend in str(offload.backend).split("+") if backend else offload.devices:
        return None
    if not backend and offload.placement == "unknown" and not all(map(device_names.is_host, facts.devices)):
        return None  # a quiet log does not show whether the device that is left took the weights
    logged = facts.device_failures.get(backend) if backend else next(iter(facts.device_failures.values()), None)
    return failed_with("placement", logged) if logged else None


def _not_listed(process: Process, backend: str, offload: Offload) -> Outcome:
    facts, skipped = process.log, process.observation.skipped_devices
    hint, logged = BACKENDS[backend].no_device_hint, facts.device_failures.get(backend)
    evidence = [*(logged.evidence if logged else ()), *([facts.no_gpu.cite()] if facts.no_gpu else ())]
    if skipped and all(device_names.is_software(*device) for device in skipped.items()):
        summary = only_software(", ".join(skipped.values()))
        hint += " To test without a GPU, use the vulkan-software recipe."
    else:
        summary = logged.summary if logged else f"llama.cpp found no {backend} device"
    where = offload.backend if offload.devices else "the host"
    return failed("placement", "device", f"{summary}; the model ran on {where}", hint, evidence or offload.evidence)
