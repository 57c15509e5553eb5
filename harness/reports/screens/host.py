"""What `doctor` and `self-test` found about this host."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from harness.reports.screens import Row, Screen
from harness.reports.text import size
from harness.schema.printed import Diagnosis, Distance, Readiness, SelfTest, Trial

_LONGEST = 140


def of_diagnosis(diagnosis: Diagnosis, in_full: bool) -> Iterator[Screen]:
    host = diagnosis.host
    gpus = [("gpu", f"{gpu.name}, driver {gpu.driver}") for gpu in host.gpus] or [("gpu", "none found")]
    cpu = f"{host.cpu}, {host.usable_cores} usable cores, {size(host.memory_bytes)}"
    yield Screen("", f"{host.os}, {host.machine}", (("cpu", cpu), *gpus))
    for each in diagnosis.recipes:
        builds = "can build" if each.can_build else "cannot build"
        runs = {True: "can run", False: "cannot run", None: "not known whether it can run"}[each.can_run]
        word = "READY" if each.can_build and each.can_run else "NOT READY"
        yield Screen(word, f"{each.recipe}: {builds}, {runs}", tuple(_rows(each, in_full)))


def of_hosts(found: Mapping[str, Diagnosis | str], not_ready: Mapping[str, str]) -> Iterator[Screen]:
    for name, each in found.items():
        screens = [Screen("NOT READY", each, ())] if isinstance(each, str) else of_diagnosis(each, in_full=False)
        yield from (replace(screen, headline=f"{name}: {screen.headline}") for screen in screens)
    if not_ready:
        yield Screen("NOT READY", "required cells that cannot run", tuple(not_ready.items()))


def _rows(readiness: Readiness, in_full: bool) -> Iterator[Row]:
    hints = []
    for finding in readiness.findings:
        if in_full or finding.status == "missing" or (finding.status == "ok" and finding.needed_to == "run"):
            yield finding.status, f"{finding.name}: {finding.detail}" if finding.detail else finding.name
            hints += [finding.hint] if finding.hint else []
    yield from (("try", hint) for hint in dict.fromkeys(hints))


def of_self_test(found: SelfTest) -> Screen:
    table = [_row(each.name, each.expected, each.result, _found(each)) for each in found.trials]
    table += [_row(f"witness {each.name}", "", each.status, each.detail) for each in found.witnesses]
    table += map(_distance_row, found.distances)
    off = [each for each in found.trials if each.result in ("wrong", "inconclusive")]
    count = sum(each.result == "as expected" for each in found.trials[1:])
    controls = "1 control fails as it" if count == 1 else f"{count} controls fail as they"
    headline = f"{off[0].name}: {off[0].detail}" if off else f"{found.recipe} passes, and {controls} should"
    rows = [("record", each.record) for each in off if each.record]
    return Screen(found.verdict.upper(), headline, (*rows, ("archive", found.archive or "")), table)


def _found(trial: Trial) -> str:
    """Leave out the failure's class where the row has it already."""
    return trial.detail.removeprefix(f"{trial.expected.removeprefix('fail: ')}: ")


def _distance_row(each: Distance) -> dict[str, str]:
    error = "not a number" if each.error is None else f"{each.error:.2g}"
    result = "within" if each.is_within else "exceeded"
    return _row(f"arithmetic {each.case}", f"under {each.tolerance:g}", result, f"{error}, in {each.part}")


def _row(name: str, expected: str, result: str, detail: str) -> dict[str, str]:
    shown = detail if len(detail) <= _LONGEST else f"{detail[: _LONGEST - 3]}..."
    return {"test": name, "expected": expected, "result": result, "found": shown}
