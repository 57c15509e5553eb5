"""What `self-test` found, as one table."""

from harness.reports.screens.base import Screen
from harness.schema.printed import Distance, SelfTest, Trial

_LONGEST = 140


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
