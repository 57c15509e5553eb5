"""The result of llama.cpp's own test-backend-ops on one device."""

import re
from collections.abc import Iterator
from itertools import product

from harness.checks.evidence import RUN, Evidence, process_of, recipe_of
from harness.checks.outcome import Outcome, as_required, confirmed, contradicted, unavailable
from harness.checks.placement.check import offload_of
from harness.parsers.lines import Log, any_of, scan
from harness.schema.build import BACKEND_OPS
from harness.schema.observation import BackendOps

NAME = "backend_ops"

_COUNT = re.compile(r"^ *(\d+)/(\d+) tests passed")


def tests_wanted(evidence: Evidence) -> dict[str, tuple[str, str]]:
    """Return each device and operation, by the name of its log. Given a list, upstream passes if any one is tested."""
    run = process_of(evidence, RUN)
    devices = [device.name for device in offload_of(run).devices] if run else []
    return {
        f"backend-ops-{''.join(filter(str.isalnum, device))}-{operation.upper()}.log": (device, operation.upper())
        for device, operation in product(devices or ["CPU"], recipe_of(evidence).witnesses.backend_ops)
    }


def check_backend_ops(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(NAME, BackendOps)) is None:
        return
    for log, (device, operation) in tests_wanted(evidence).items():
        if log in seen.statuses:
            outcome = evidence.parse(log, judge_backend_ops, seen.statuses[log], f"{device} for {operation}")
        else:
            outcome = unavailable(NAME, f"this llama.cpp has no {BACKEND_OPS}")
        yield as_required(outcome, "required", "output")


def judge_backend_ops(log: Log, status: int | None, device: str) -> Outcome:
    """Judge by the count of tests in the log, because the program exits 0 for devices that it skipped."""
    lines = list(scan(log, any_of(["tests passed", "FAIL"])))
    counts = [(int(found[1]), int(found[2])) for line in lines if (found := _COUNT.match(line.text))]
    good, total = sum(count[0] for count in counts), sum(count[1] for count in counts)
    failures = [line.cite() for line in lines if "FAIL" in line.text][:5]
    hint = f"Report the failing cases in {log.name} to llama.cpp, or try another driver."
    if status is None:
        return unavailable(NAME, f"test-backend-ops did not finish on {device} within run.timeout")
    if good < total or status < 0 or (total and status):
        summary = f"test-backend-ops failed on {device}: {good} of {total} tests passed, status {status}"
        return contradicted(NAME, "output", summary, hint, failures)
    if not total:
        return unavailable(NAME, f"test-backend-ops tested nothing on {device}: check that name")
    return confirmed(NAME, f"{total} tests passed on {device}")
