"""Render an overview as one HTML file that works offline."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import jinja2

from harness.records.diff import diff
from harness.release.pages import sign_off
from harness.release.pages.changes import Series, last_pass_before, series_of
from harness.release.pages.overview import Overview, RunSummary, short
from harness.reports.screens.speed import Cells, of_differences
from harness.reports.text import inert, size
from harness.schema.record import Record
from harness.schema.results import Check

_FOLDER = Path(__file__).with_name("html")
_MOST_SERIES, _MOST_DETAILED = 60, 1000
# A name in a record is untrusted: it must not lead out of its folder, or to a page that a browser would run.
_LINKED = re.compile(r"\w[\w.+-]*\.(log|txt|jsonl|csv|png|diff|yaml)")
_OF_A_WITNESS = ("confirmed", "contradicted", "unavailable")
_MOST_LINKS, _MOST_DIFFERENCES = 30, 15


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
        details_of=partial(_details_of, overview=overview, page_folder=folder),
        script=script,
        # The page's policy lets this one script run, and nothing else.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _chart(series: Series) -> _Chart:
    speeds = [speed.tokens_per_second for _, speed in series.points]

    def place(index: float, speed: float) -> tuple[float, float]:
        return round(6 + 288 * index / (len(speeds) - 1), 1), round(68 - 60 * speed / max(speeds), 1)

    levels = [place(step.index - 0.5, level) for step in series.steps for level in (step.before, step.after)]
    if series.steps:
        levels = [place(0, series.steps[0].before), *levels, place(len(speeds) - 1, series.steps[-1].after)]
    return _Chart(series, [place(*each) for each in enumerate(speeds)], levels)


class _Plot(NamedTuple):
    """A soak's lines in the same box, with the time across."""

    title: str
    top: float
    seconds: float
    lines: dict[str, str]


def _plots(record: Record) -> Iterator[_Plot]:
    soak = record.server and record.server.soak
    for title, lines in soak.curves().items() if soak else ():
        end, top = (max(1, *values) for values in zip(*chain.from_iterable(lines.values()), strict=True))
        placed = {
            name: " ".join(f"{6 + 288 * at / end:.1f},{68 - 60 * value / top:.1f}" for at, value in points)
            for name, points in lines.items()
        }
        yield _Plot(title, top, end, placed)


@dataclass(frozen=True)
class _Details:
    """What an opened run shows."""

    facts: list[tuple[str, str]]
    checks: list[Check]
    witnesses: list[Check]
    plots: list[_Plot]
    links: dict[str, str]
    last_pass: RunSummary | None
    differences: list[Cells]


def _details_of(run: RunSummary, overview: Overview, page_folder: Path) -> _Details:
    record, last = run.record, last_pass_before(run, overview)
    folder = quote(os.fsencode(os.path.relpath(run.stored.path.parent, page_folder)))
    cited = {each.file for each in run.evidence}
    names = sorted(filter(_LINKED.fullmatch, record.files), key=lambda name: name not in cited)[:_MOST_LINKS]
    found = diff(last.record, record) if last else ()
    more = {"what": f"{len(found) - _MOST_DIFFERENCES} more, which `diff` lists", "A": "", "B": ""}
    return _Details(
        facts=[(label, text) for label, text in _facts(record) if text],
        checks=[each for each in record.checks if each.status not in _OF_A_WITNESS],
        witnesses=[each for each in record.checks if each.status in _OF_A_WITNESS],
        plots=list(_plots(record)),
        links={name: f"./{folder}/{quote(name)}" for name in ("record.json", *names)},
        last_pass=last,
        differences=[*of_differences(found[:_MOST_DIFFERENCES]), *[more] * (len(found) > _MOST_DIFFERENCES)],
    )


def _facts(record: Record) -> Iterator[tuple[str, str | None]]:
    yield "Reply", record.run.reply if record.run else None
    if score := record.server and record.server.held_out:
        right = f"{score.right} of {score.total} in {score.filename}"
        yield "Score", f"{score.score:.1%}: {right}; expected {score.expected:.1%}"
    for row in record.bench.rows[:_MOST_DIFFERENCES] if record.bench else ():
        yield row.title, f"{row.tokens_per_second:,.1f} tokens/s" if row.tokens_per_second else row.detail
    yield "Commit", record.source.commit if record.source else None
    if artifact := record.artifact:
        yield "Artifact", f"{artifact.name}, sha256 {artifact.sha256}"
    if model := record.model:
        yield "Model", f"{model.filename}, {model.quantization}, sha256 {model.sha256}"
        yield "Tokenizer", model.tokenizer.sha256 and f"sha256 {model.tokenizer.sha256}"
    for each in record.extra_models:
        yield each.role.capitalize(), f"{each.identity.filename}, sha256 {each.identity.sha256}"
    yield "Driver", ", ".join(record.host.drivers)
