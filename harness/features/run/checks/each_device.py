"""The canary on each device alone. In a split, a device may get no work, and a wrong answer names no device."""

import re
from collections.abc import Iterator

from harness.checks.evidence import RUN, Evidence, Process, process_of, recipe_of
from harness.checks.outcome import Outcome, failed_with, passed, undecided
from harness.checks.placement.check import offload_of
from harness.features.run.checks.canary import check_canary_run, has_own_split, on_devices
from harness.parsers.device_names import backend_of
from harness.schema.recipe import CANARY_REPLY, Recipe

NAME = "canary.each_device"


def devices_in_use(process: Process, recipe: Recipe) -> list[str]:
    """Return the devices that a larger model would be spread over. A recipe's own split may leave some out."""
    found = {each.name: each.description for each in offload_of(process).devices}
    if not has_own_split(recipe.run):
        found |= {name: each.description for name, each in process.log.devices.items() if each.is_used}
    own = (name for name, description in found.items() if backend_of(name, description) == recipe.backend)
    return sorted(own, key=lambda name: (len(name), name))


def devices_of_the_run(evidence: Evidence) -> list[str]:
    run, recipe = process_of(evidence, RUN), recipe_of(evidence)
    return devices_in_use(run, recipe) if run and recipe.expected_offload != "none" else []


def as_word(device: str) -> str:
    return re.sub(r"\W", "_", device)


def process_name(device: str) -> str:
    return f"canary-{as_word(device)}"


def check_device(evidence: Evidence, device: str) -> Outcome | None:
    name, run = process_name(device), process_of(evidence, RUN)
    described = run.log.devices.get(device) if run else None
    label = f"{device} ({described.description})" if described and described.description else device
    outcome = check_canary_run(evidence, name, on_devices(recipe_of(evidence), device), f"on {label} alone")
    if outcome and outcome.check.status == "pass" and (process := process_of(evidence, name)):
        holders = [each.name for each in offload_of(process).devices]
        return outcome if holders == [device] else undecided(NAME, f"{name}.log shows weights on {', '.join(holders)}")
    return outcome


def check_each_device(evidence: Evidence) -> Iterator[Outcome]:
    outcomes = {device: check_device(evidence, device) for device in devices_of_the_run(evidence)}
    failures = {device: each.failure for device, each in outcomes.items() if each and each.failure}
    healthy = [device for device, each in outcomes.items() if each and each.check.status == "pass"]
    if failures:
        first, *others = failures
        also = f"; it also fails on {', '.join(others)}" if others else ""
        summary = failures[first].summary + also + (f"; it passes on {', '.join(healthy)}" if healthy else "")
        yield failed_with(NAME, failures[first].model_copy(update={"summary": summary}))
    elif doubts := [(device, each) for device, each in outcomes.items() if each and device not in healthy]:
        yield undecided(NAME, f"on {doubts[0][0]} alone: {doubts[0][1].check.detail}")
    elif all(outcomes.values()):
        yield passed(NAME, f"it said {CANARY_REPLY} on each of {', '.join(healthy)}")
