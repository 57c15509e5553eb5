"""The answer of `compare`: first whether B can take A's place, then what blocks, then what only changed."""

from collections.abc import Iterator, Sequence

from harness.features.speed.checks import COMPARE
from harness.reports.screens import Row
from harness.schema.record import Record
from harness.schema.speed import Comparison
from harness.schema.upgrade import Change

_MOST_OF_A_PART, _WIDTH = 5, 220
_BEHIND_A_SPEED = ("cpu features", "BLAS", "option.CMAKE_BUILD_TYPE", "backend")


def changes_with_speed(record: Record) -> list[Change]:
    assert record.comparison
    found = list(record.comparison.changes)
    check = next((each for each in record.checks if each.name == COMPARE), None)
    if check and any(each.change != "no change" for each in record.comparison.ratios):
        summary = "; ".join(f"{each.describe()}, {each.change}" for each in record.comparison.ratios)
        excuse = "".join(check.detail.partition("accepted: ")[1:]) or None
        found.append(Change(name="speed", summary=summary, blocks=check.status == "fail", excuse=excuse))
        found += [Change(name="speed.cause", summary=text) for text in _causes(record.comparison)]
    return found


def _causes(comparison: Comparison) -> Iterator[str]:
    for name in _BEHIND_A_SPEED:
        if pair := comparison.differences.get(name):
            a, b = (set((each or "").split()) for each in pair)
            only = (f"only {who} has {' '.join(sorted(own))}" for who, own in (("A", a - b), ("B", b - a)) if own)
            how = (
                ", ".join(only)
                if name == "cpu features"
                else f"{pair[0] or 'unknown'} in A, {pair[1] or 'unknown'} in B"
            )
            yield f"{name.removeprefix('option.')} may explain it: {how}"


def answer_of(record: Record) -> str | None:
    """Return None where the usual headline says more."""
    if not record.comparison or record.comparison.parts == ("speed",):
        return None
    if blocking := [each for each in changes_with_speed(record) if each.blocks]:
        parts = ", ".join(dict.fromkeys(each.part for each in blocking))
        return (
            f"B cannot take A's place: {len(blocking)} change{'s block' if blocking[1:] else ' blocks'} it, in {parts}"
        )
    checked = [
        each.name.removeprefix(f"{COMPARE}.")
        for each in record.checks
        if each.status == "pass" and each.name != "bench"
    ]
    return (
        f"B can take A's place, by {', '.join(checked).replace(COMPARE, 'speed')}" if record.verdict == "pass" else None
    )


def grouped(record: Record) -> dict[str, list[Change]]:
    changes = changes_with_speed(record) if record.comparison else []
    groups = {
        "blocks": [each for each in changes if each.blocks],
        "excused": [each for each in changes if each.excuse],
        "changed": [each for each in changes if not (each.blocks or each.excuse)],
    }
    return {title: found for title, found in groups.items() if found}


def rows_of(record: Record) -> Iterator[Row]:
    for title, changes in grouped(record).items():
        yield from ((title * (index == 0), text) for index, text in enumerate(_lines(changes)))
    if answer_of(record):
        yield from (
            ("no speed", each.detail) for each in record.checks if each.name == "bench" and each.status != "pass"
        )
    if record.comparison and record.comparison.bisect:
        yield "find it", record.comparison.bisect
    if any(each.blocks for each in (record.comparison.changes if record.comparison else ())):
        yield "accept", "If you can live with a change, put its name and a reason in the recipe's compare.accept."


def _lines(changes: Sequence[Change]) -> Iterator[str]:
    for part in dict.fromkeys(each.part for each in changes):
        own = [each for each in changes if each.part == part]
        for each in own[:_MOST_OF_A_PART]:
            summary = f"{each.summary:.{_WIDTH}}{'...' * (len(each.summary) > _WIDTH)}"
            yield f"{each.name}: {summary}{f' ({each.excuse})' if each.excuse else ''}"
            yield from [f"  try: {each.hint}"] if each.blocks and each.hint else ()
        if rest := len(own[_MOST_OF_A_PART:]):
            yield f"{part}: and {rest} more, in compare.html"
