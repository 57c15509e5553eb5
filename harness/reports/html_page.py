"""Render an overview as one HTML file that works offline."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

import jinja2

from harness.reports.overview import Overview, RunSummary, Speed
from harness.reports.text import inert, size

_FOLDER = Path(__file__).with_name("html")
_MOST_SERIES, _MOST_POINTS = 60, 200


def as_html(overview: Overview) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: inert(value) if type(value) is str else value,
    )
    environment.filters["size"] = size
    script, series = (_FOLDER / "filter.js").read_text(), overview.speeds()
    return environment.get_template("report.html").render(
        overview=overview,
        charts=[(points[-_MOST_POINTS:], _dots(points[-_MOST_POINTS:])) for points in series[:_MOST_SERIES]],
        series=len(series),
        script=script,
        # The page's policy lets this one script run, and nothing else.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _dots(points: Sequence[tuple[RunSummary, Speed]]) -> list[tuple[float, float]]:
    """Return the points' positions in a box of 300 by 70, with time across and zero at the bottom."""
    first, top = points[0][0].started, max(speed.tokens_per_second for _, speed in points)
    span = (points[-1][0].started - first).total_seconds() or 1
    return [
        (
            round(6 + 288 * (run.started - first).total_seconds() / span, 1),
            round(68 - 60 * speed.tokens_per_second / top, 1),
        )
        for run, speed in points
    ]
