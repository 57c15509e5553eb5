"""Render an overview as one HTML file that works offline."""

import base64
import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jinja2

from harness.release.pages import sign_off
from harness.release.pages.changes import Series, series_of
from harness.release.pages.overview import Overview, short
from harness.release.pages.run_details import details_of
from harness.reports.text import inert, size

_FOLDER = Path(__file__).with_name("html")
_MOST_SERIES, _MOST_DETAILED = 60, 1000


class _Chart(NamedTuple):
    """Positions in a box of 300 by 70, with the runs across and zero at the bottom."""

    series: Series
    dots: list[tuple[float, float]]
    levels: list[tuple[float, float]]


def as_html(overview: Overview, folder: Path = Path()) -> str:
    """`folder` is where the page will lie. Its links to the logs are relative to that."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: inert(value) if type(value) is str else value,
    )
    environment.filters["size"] = size
    environment.globals |= {"short": short, "note_on": sign_off.note_on}
    script, series, problems = (_FOLDER / "filter.js").read_text(), series_of(overview), sign_off.problems_of(overview)
    detailed = [*overview.runs[:_MOST_DETAILED], *(each.run for each in problems if each.run)]
    return environment.get_template("report.html").render(
        overview=overview,
        answer=sign_off.answer_of(overview),
        problems=problems,
        gate_grid=sign_off.gate_grid(overview),
        charts=list(map(_chart, series[:_MOST_SERIES])),
        series=len(series),
        detailed={run.id for run in detailed},
        details_of=partial(details_of, overview=overview, page_folder=folder),
        script=script,
        # The page's policy lets this one script run, and nothing else.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _chart(series: Series) -> _Chart:
    speeds = [speed.tokens_per_second for _, speed in series.points]
    place: Callable[[float, float], tuple[float, float]] = partial(_place, len(speeds), max(speeds))
    levels = [place(step.index - 0.5, level) for step in series.steps for level in (step.before, step.after)]
    if series.steps:
        levels = [place(0, series.steps[0].before), *levels, place(len(speeds) - 1, series.steps[-1].after)]
    return _Chart(series, [place(*each) for each in enumerate(speeds)], levels)


def _place(count: int, top: float, index: float, speed: float) -> tuple[float, float]:
    return round(6 + 288 * index / (count - 1), 1), round(68 - 60 * speed / top, 1)
