"""The checks of one process that answers the prompt."""

from collections.abc import Iterator

from harness.backends import BACKENDS
from harness.checks.answers import VISION, judge_images
from harness.checks.driver import judge_driver
from harness.checks.ending import check_ending
from harness.checks.evidence import Evidence, Process, process_of, workload_of
from harness.checks.extra_models import judge_extras
from harness.checks.libraries import judge_load_errors, judge_own_libraries
from harness.checks.operations import judge_traced_operations
from harness.checks.outcome import Outcome, as_required, failed, passed, undecided
from harness.checks.placement.check import check_loaded_file, check_placement, doubt_operations, expectations_of
from harness.checks.placement.expectations import only_software
from harness.checks.trace import judge_trace
from harness.checks.warnings import judge_warnings
from harness.features.run.checks.reply import check_reply
from harness.parsers import device_names
from harness.parsers.log_facts import LogFacts
from harness.schema.observation import Observation
from harness.schema.offload import Offload
from harness.schema.recipe import Recipe
from harness.schema.workload import Workload

RUN = "run"


def check_process(evidence: Evidence, name: str, recipe: Recipe, is_canary: bool = False) -> Iterator[Outcome]:
    """Yield the checks of the process NAME. If it could not work, or did not end well, that is the only check."""
    if (process := process_of(evidence, name)) is None:
        return
    seen = process.observation
    if broken := judge_load_errors(seen.load_errors, evidence.record):
        yield broken
        return
    yield (ending := check_ending(process))
    if ending.failure:
        return
    offload, placement = check_placement(process, expectations_of(recipe), recipe.backend)
    if recipe.witnesses.operations == "off" and not is_canary:
        placement = doubt_operations(process, expectations_of(recipe), placement)
    yield judge_own_libraries(seen.loaded, evidence.record, offload.backend)
    yield _check_model(process)
    yield (placement := _judge_no_device(recipe, seen, process.log, offload) or placement)
    workload, extras = (Workload.CHAT, ()) if is_canary else (workload_of(evidence), evidence.record.extra_models)
    warned = judge_warnings(process.log, workload.uses_template)
    yield from filter(None, [judge_extras(process, extras, expectations_of(recipe), recipe.backend), warned])
    yield (reply := check_reply(process, recipe, workload))
    if workload is Workload.VISION and not reply.failure:
        yield judge_images(VISION, seen.answers.images)
    yield as_required(judge_driver(seen.driver, offload), recipe.witnesses.driver, "device")
    if traced := judge_trace(process):
        yield traced
    if placement.check.status == "pass" and (ran := judge_traced_operations(process, expectations_of(recipe))):
        yield as_required(ran, recipe.witnesses.operations, "placement")


def _check_model(process: Process) -> Outcome:
    if process.observation.model_path is None:
        return undecided("model", "it was not noted which file should be loaded")
    return check_loaded_file(process) or passed("model", "the file that was loaded is the hashed one")


def missed_backend(recipe: Recipe, offload: Offload) -> bool:
    """Whether the recipe wants weights on its backend, and they are known to be elsewhere."""
    backends = (offload.backend or recipe.backend).split("+")
    return recipe.expected_offload != "none" and recipe.backend not in backends


def _judge_no_device(recipe: Recipe, seen: Observation, facts: LogFacts, offload: Offload) -> Outcome | None:
    """Return a `device` failure if the recipe's backend had no device. llama.cpp then runs elsewhere and exits 0."""
    if not missed_backend(recipe, offload) or seen.listed_devices is None:
        return None
    if any(device_names.backend_of(*device) == recipe.backend for device in seen.listed_devices.items()):
        return None
    hint, logged = BACKENDS[recipe.backend].no_device_hint, facts.device_failures.get(recipe.backend)
    evidence = [*(logged.evidence if logged else ()), *([facts.no_gpu.cite()] if facts.no_gpu else ())]
    skipped = seen.skipped_devices
    if skipped and all(device_names.is_software(*device) for device in skipped.items()):
        summary = only_software(", ".join(skipped.values()))
        hint += " To test without a GPU, use the vulkan-software recipe."
    else:
        summary = logged.summary if logged else f"llama.cpp found no {recipe.backend} device"
    where = offload.backend if offload.devices else "the host"
    return failed("placement", "device", f"{summary}; the model ran on {where}", hint, evidence or offload.evidence)
