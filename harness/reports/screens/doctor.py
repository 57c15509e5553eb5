"""What `doctor` found, for people."""

from collections.abc import Iterator

from harness.reports.screens.base import Row, Screen
from harness.reports.text import size
from harness.schema.printed import Diagnosis, Readiness


def screens(diagnosis: Diagnosis, in_full: bool) -> Iterator[Screen]:
    host = diagnosis.host
    gpus = [("gpu", f"{gpu.name}, driver {gpu.driver}") for gpu in host.gpus] or [("gpu", "none found")]
    cpu = f"{host.cpu}, {host.usable_cores} usable cores, {size(host.memory_bytes)}"
    yield Screen("", f"{host.os}, {host.machine}", (("cpu", cpu), *gpus))
    for each in diagnosis.recipes:
        builds = "can build" if each.can_build else "cannot build"
        runs = {True: "can run", False: "cannot run", None: "not known whether it can run"}[each.can_run]
        word = "READY" if each.can_build and each.can_run else "NOT READY"
        yield Screen(word, f"{each.recipe}: {builds}, {runs}", tuple(_rows(each, in_full)))


def _rows(readiness: Readiness, in_full: bool) -> Iterator[Row]:
    hints = []
    for finding in readiness.findings:
        if in_full or finding.status == "missing" or (finding.status == "ok" and finding.needed_to == "run"):
            yield finding.status, f"{finding.name}: {finding.detail}" if finding.detail else finding.name
            hints += [finding.hint] if finding.hint else []
    yield from (("try", hint) for hint in dict.fromkeys(hints))
