"""The result of llama.cpp's own test-backend-ops on one device."""

import re

from harness.checks.outcome import Outcome, confirmed, contradicted, unavailable
from harness.parsers.lines import Log, any_of, scan

NAME = "backend_ops"

_COUNT = re.compile(r"^ *(\d+)/(\d+) tests passed")


def judge_backend_ops(log: Log, status: int | None, device: str) -> Outcome:
    """It exits 0 for devices that it skipped, so only its count of tests is evidence."""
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
