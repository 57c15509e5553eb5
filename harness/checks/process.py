"""The checks of one llama-cli process that answers the prompt."""

from collections.abc import Iterator

from harness.backends import BACKENDS
from harness.checks.driver import judge_driver
from harness.checks.ending import check_ending
from harness.checks.evidence import Evidence, Process, process_of
from harness.checks.libraries import judge_libraries
from harness.checks.operations import judge_traced_operations
from harness.checks.outcome import Outcome, as_required, failed, passed, undecided
from harness.checks.placement.check import check_loaded_file, check_placement, expectations_of
from harness.checks.placement.expectations import only_software
from harness.checks.reply import check_reply
from harness.checks.trace import judge_trace
from harness.parsers import device_names
from harness.parsers.log_facts import LogFacts
from harness.schema.observation import Observation
from harness.schema.offload import Offload
from harness.schema.recipe import Recipe

RUN = "run"


def check_process(evidence: Evidence, name: str, recipe: Recipe) -> Iterator[Outcome]:
    """Yield the checks of the process NAME. If it did not end well, that is the only check."""
    if (process := process_of(evidence, name)) is None:
        return
    seen, build = process.observation, evidence.record.build
    yield (ending := check_ending(process))
    if ending.failure:
        return
    offload, placement = check_placement(process, expectations_of(recipe), recipe.backend)
    yield judge_libraries(seen.loaded, build.files if build else {}, offload.backend)
    yield _check_model(process)
    yield (placement := _judge_no_device(recipe, seen, process.log, offload) or placement)
    yield check_reply(process, recipe)
    yield as_required(judge_driver(seen.driver, offload), recipe.witnesses.driver, "device")
    if traced := judge_trace(process):
        yield traced
    if placement.check.status == "pass" and (ran := judge_traced_operations(process, expectations_of(recipe))):
        yield as_required(ran, recipe.witnesses.operations, "placement")


def _check_model(process: Process) -> Outcome:
    if process.observation.model_path is None:
        return undecided("model", "it was not noted which file should be loaded")
    return check_loaded_file(process) or passed("model", "the file that was loaded is the hashed one")


def _judge_no_device(recipe: Recipe, seen: Observation, facts: LogFacts, offload: Offload) -> Outcome | None:
    """Return a `device` failure if there was no device at all. llama.cpp then runs on the CPU and exits 0."""
    if offload.placement != "none" or recipe.expected_offload == "none" or seen.listed_devices is None:
        return None
    if any(device_names.backend_of(*device) == recipe.backend for device in seen.listed_devices.items()):
        return None
    hint, logged = BACKENDS[recipe.backend].no_device_hint, facts.device_failure
    evidence = [*(logged.evidence if logged else ()), *([facts.no_gpu.cite()] if facts.no_gpu else ())]
    skipped = seen.skipped_devices
    if skipped and all(device_names.is_software(*device) for device in skipped.items()):
        summary = only_software(", ".join(skipped.values()))
        hint += " To test without a GPU, use the vulkan-software recipe."
    else:
        summary = logged.summary if logged else f"llama.cpp found no {recipe.backend} device"
    return failed("placement", "device", f"{summary}; the model ran on the host", hint, evidence or offload.evidence)
