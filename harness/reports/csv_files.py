"""Write measurements as CSV. Text is escaped, so that no spreadsheet takes it for a formula."""

import csv
import io
from collections.abc import Mapping, Sequence

from harness.schema.speed import BisectStep, Ratio, Row

_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


def of_rows(rows: Sequence[Row]) -> str:
    return _sheet([_flat(row) for row in rows])


def _flat(row: Row) -> dict[str, object]:
    times = {"first_token_ms": row.first_token_ms, "latency_ms": row.latency_ms}
    return {
        **row.model_dump(include={"test", "tokens", "depth", "verdict", "tokens_per_second", "samples"}),
        **row.varied,
        **{f"{name}_{p}": getattr(each, p) for name, each in times.items() if each for p in ("p50", "p90", "p99")},
        **(row.loss.model_dump() if row.loss else {}),
        **row.usage.model_dump(),
        **row.conditions,
        "detail": row.detail,
        "log": row.log,
    }


def of_ratios(ratios: Sequence[Ratio]) -> str:
    bounds = (dict(zip(("low", "high"), each.interval or (), strict=False)) for each in ratios)
    return _sheet([each.model_dump(exclude={"interval"}) | ends for each, ends in zip(ratios, bounds, strict=True)])


def of_steps(steps: Sequence[BisectStep]) -> str:
    return _sheet([step.model_dump() for step in steps])


def _sheet(rows: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA) else value
