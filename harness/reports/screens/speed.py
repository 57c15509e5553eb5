"""The parts of a screen that show speeds, comparisons, tunings and bisections."""

import os
import re
import shlex
import statistics
from collections.abc import Iterator, Sequence

from harness.features.speed.checks.tests import hardware_of
from harness.features.speed.tuning import speeds_of_both
from harness.reports.text import size
from harness.schema.record import Difference, Record
from harness.schema.speed import Ratio, Row

Cells = dict[str, str]
_SHOWN = ("threads", "batch", "micro_batch", "cache_type_k", "cache_type_v", "flash_attention")
_WIDTH = 70
_EXPORTS = (".csv", ".html", ".md", ".png", ".yaml")


def table_of(record: Record) -> list[Cells]:
    if record.bisection:
        steps = record.bisection.steps
        return [
            {"commit": s.commit[:12], "answer": s.answer, "subject": s.subject[:50], "why": s.detail} for s in steps
        ]
    if record.comparison:
        return [_of_ratio(each) for each in record.comparison.ratios]
    return [_of_row(row) for row in record.bench.rows] if record.bench and record.kind != "tune" else []


def lines_of(record: Record) -> Iterator[tuple[str, str]]:
    if record.bench and record.bench.rows and not record.comparison:
        conditions = record.bench.rows[0].conditions
        shown = [name for name in _SHOWN if all(row.conditions[name] == conditions[name] for row in record.bench.rows)]
        settings = (f"{name} {conditions[name]}" for name in shown)
        yield "measured", ", ".join([f"on {hardware_of(record.bench.rows)}", *settings])
    if comparison := record.comparison:
        for name, label, own in zip("AB", comparison.labels, (comparison.a, comparison.b), strict=True):
            yield name, f"{label} ({own})"
        differing = [
            f"{name}: {a or 'none':.40} | {b or 'none':.40}" for name, (a, b) in comparison.differences.items()
        ]
        yield from listed("differs", differing or ["no condition"] * bool(comparison.ratios))
    if tuning := record.tuning:
        yield "settings", ", ".join(f"{name}={value}" for name, value in tuning.settings.items()) or "the defaults"
        speeds = speeds_of_both(record.bench.rows if record.bench else (), tuning.settings)
        for label, speed in zip(("winner", "defaults"), speeds, strict=True):
            yield label, f"{speed:,.1f} tokens/s" if speed else "no speed, since the trial failed"
        yield from listed("found", tuning.findings)
        variables = [f"{name}={value}" for name, value in tuning.env.items()]
        yield "serve", shlex.join([*["env"] * bool(variables), *variables, *tuning.argv])
    if repeat := record.repeats:
        yield "repeats", repeat.record
        changes = ["{what}: {A} | now {B}".format(**each) for each in of_differences(repeat.differences)]
        yield from listed("differs", changes or ["nothing"])
    if exports := [name for name in record.files if name.endswith(_EXPORTS)]:
        yield "exports", ", ".join(exports)


def listed(label: str, texts: Sequence[str]) -> Iterator[tuple[str, str]]:
    return ((label * (index == 0), text) for index, text in enumerate(texts))


def of_differences(found: Sequence[Difference]) -> list[Cells]:
    return [{"what": each.topic, "A": _brief(each.a, each.b), "B": _brief(each.b, each.a)} for each in found]


def _brief(text: str | None, other: str | None) -> str:
    """Shorten hashes. Of a long value, show the part from just before the first difference."""
    if text is None:
        return "-"
    text, other = (re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28,}", r"\1", each) for each in (text, other or ""))
    same = len(os.path.commonprefix([text, other]))  # noqa: RUF071
    if max(len(text), len(other)) > _WIDTH and (start := same - _WIDTH // 4) > 0:
        text = f"...{text[start:]}"
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."


def _of_row(row: Row) -> Cells:
    usage, layers, speed, loss = row.usage, row.offload.layers, row.tokens_per_second, row.loss
    cells = {
        **row.varied,
        "test": row.label,
        "ran on": f"{row.conditions['backend']}{f' {layers.placed}/{layers.total}' if row.offload.devices else ''}",
        "tokens/s": f"{speed:,.1f}" if speed else row.verdict.upper(),
        "range": f"{min(row.samples):,.1f} to {max(row.samples):,.1f}" if speed else "",
    }
    for name, times in (("first token", row.first_token_ms), ("reply", row.latency_ms)):
        cells |= {f"{name}, ms p50/90/99": f"{times.p50:.0f}/{times.p90:.0f}/{times.p99:.0f}"} if times else {}
    if "quantization" in row.varied:
        cells["size"] = size(int(row.conditions["model_bytes"]))
        cells["KL divergence"] = f"{loss.kl_divergence:.4f} +-{loss.standard_error:.4f}" if loss else "source"
    cells |= {"memory": size(usage.peak_memory_bytes)} if usage.peak_memory_bytes else {}
    cells |= {"GPU memory": size(usage.gpu_memory_bytes)} if usage.gpu_memory_bytes else {}
    return cells | ({} if usage.gpu_utilisation is None else {"GPU busy": f"{usage.gpu_utilisation}%"})


def _of_ratio(ratio: Ratio) -> Cells:
    return {
        "test": ratio.label,
        "A, tokens/s": f"{statistics.median(ratio.a):,.1f}",
        "B, tokens/s": f"{statistics.median(ratio.b):,.1f}",
        "B/A": f"{ratio.ratio:.3f}",
        "interval": "{:.3f} to {:.3f}".format(*ratio.interval) if ratio.interval else "none",
        "B is": ratio.change,
    }
