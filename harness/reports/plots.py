"""Measurements as pictures."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.features.speed.checks.tests import hardware_of
from harness.reports.text import inert
from harness.schema.speed import Ratio, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE, _GREY, _RED, _GREEN = "#3b6ea5", "#9aa3ad", "#c0392b", "#2e8b57"
_COLOURS = {"faster": _GREEN, "slower": _RED, "no change": _BLUE, "inconclusive": _GREY}


@contextmanager
def _panels(path: Path, title: str, count: int, lines: int) -> Iterator[list[Axes]]:
    """Side by side, with one label for each line across them."""
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figure = Figure(figsize=(4 + 2.8 * count, 1.5 + 0.3 * lines), layout="constrained")
        panels = list(figure.subplots(1, count, sharey=True, squeeze=False)[0])
        panels[0].set_ylim(lines - 0.4, -0.6)
        figure.suptitle(inert(title), wrap=True)
        yield panels
        figure.savefig(path, dpi=110)


def _name(varied: Mapping[str, str]) -> str:
    return inert(", ".join(f"{name}={value}" for name, value in varied.items()))[:90]


def _title(rows: Sequence[Row]) -> str:
    first = rows[0].conditions
    return f"{first['model']} on {hardware_of(rows)}, commit {first['commit'][:7]}"


def _bar(panel: Axes, line: int, samples: Sequence[float], colour: str = _BLUE) -> None:
    if not samples:
        panel.annotate(" no speed", (0, line), va="center", color=_RED)
        return
    middle = statistics.median(samples)
    panel.barh(line, middle, 0.7, color=colour, alpha=0.55)
    panel.plot(samples, [line] * len(samples), ".", color="black", markersize=3, scaley=False)
    panel.annotate(f"  {middle:,.4g}" if middle < 1000 else f"  {middle:,.0f}", (max(samples), line), va="center")
    panel.margins(x=0.2)


def of_rows(rows: Sequence[Row], path: Path) -> None:
    """A bar for each row's median, with its samples as dots."""
    served = rows[0].test == "server"
    cells: dict[str, dict[str, Sequence[float]]] = {}
    for row in rows:
        line = ", ".join(filter(None, [_name(row.varied), row.label if served else ""]))
        cells.setdefault("tokens/s, all callers" if served else f"{row.label}, tokens/s", {})[line] = row.samples
        for title, times in (("first token, ms", row.first_token_ms), ("whole reply, ms", row.latency_ms)):
            if times:
                cells.setdefault(title, {})[line] = times.samples
    for row in rows if "quantization" in rows[0].varied and not served else ():
        cells.setdefault("size, MiB", {})[_name(row.varied)] = [int(row.conditions["model_bytes"]) / 2**20]
        cells.setdefault("KL divergence", {})[_name(row.varied)] = [row.loss.kl_divergence if row.loss else 0]
    lines = list(dict.fromkeys(line for column in cells.values() for line in column))
    with _panels(path, _title(rows), len(cells), len(lines)) as panels:
        panels[0].set_yticks(range(len(lines)), lines)
        for panel, (title, column) in zip(panels, cells.items(), strict=True):
            panel.set_xlabel(title)
            for line, samples in column.items():
                _bar(panel, lines.index(line), samples)


def of_trials(rows: Sequence[Row], winner: Mapping[str, str], path: Path) -> None:
    points: dict[str, list[float]] = {}
    for row in rows:
        point = {name: value for name, value in sorted(row.varied.items()) if name != "side"}
        is_default = row.varied.get("side") in ("first", "defaults")
        points.setdefault("the defaults" if is_default else _name(point), []).extend(row.samples)
    lines = sorted(points, key=lambda line: -statistics.median(points[line] or [0]))
    colours = {_name(dict(sorted(winner.items()))): _GREEN, "the defaults": _BLUE}
    with _panels(path, f"{_title(rows)}. Green is the winner", 1, len(lines)) as (panel,):
        panel.set_yticks(range(len(lines)), lines)
        panel.set_xlabel(f"{rows[0].label}, tokens/s")
        for index, line in enumerate(lines):
            _bar(panel, index, points[line], colours.get(line, _GREY))


def of_ratios(ratios: Sequence[Ratio], threshold: float, path: Path) -> None:
    title = "Dots are rounds, bars are intervals, and the band is the threshold"
    with _panels(path, title, 1, len(ratios)) as (panel,):
        panel.figure.set_figheight(1.5 + 0.6 * len(ratios))  # type: ignore[union-attr]
        panel.set_yticks(range(len(ratios)), [f"{each.label}\n{each.ratio:.3f}, {each.change}" for each in ratios])
        panel.set_xlabel("B's speed over A's")
        panel.axvspan(1 - threshold, 1 + threshold, color=_GREY, alpha=0.2)
        panel.axvline(1, color=_GREY)
        for line, each in enumerate(ratios):
            rounds, colour = [b / a for a, b in zip(each.a, each.b, strict=True)], _COLOURS[each.change]
            panel.plot(rounds, [line + 0.2] * len(rounds), ".", color="black", markersize=4, scaley=False)
            panel.plot(each.interval or (), [line] * len(each.interval or ()), color=colour, linewidth=3, scaley=False)
            panel.plot(each.ratio, line, "o", color=colour, markersize=8, scaley=False)
