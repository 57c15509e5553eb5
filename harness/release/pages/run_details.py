"""What an opened run shows on the HTML page."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from harness.records.diff import diff
from harness.release.pages.changes import last_pass_before
from harness.release.pages.overview import Overview, RunSummary
from harness.reports.screens.speed import Cells, of_differences
from harness.schema.record import Record
from harness.schema.results import Check

# A name in a record is untrusted: it must not lead out of its folder, or to a page that a browser would run.
_LINKED = re.compile(r"\w[\w.+-]*\.(log|txt|jsonl|csv|png|diff|yaml)")
_OF_A_WITNESS = ("confirmed", "contradicted", "unavailable")
_MOST_LINKS, _MOST_DIFFERENCES = 30, 15


@dataclass(frozen=True)
class Details:
    facts: list[tuple[str, str]]
    checks: list[Check]
    witnesses: list[Check]
    links: dict[str, str]
    last_pass: RunSummary | None
    differences: list[Cells]


def details_of(run: RunSummary, overview: Overview, page_folder: Path) -> Details:
    record, last = run.record, last_pass_before(run, overview)
    folder = quote(os.fsencode(os.path.relpath(run.stored.path.parent, page_folder)))
    cited = {each.file for each in run.evidence}
    names = sorted(filter(_LINKED.fullmatch, record.files), key=lambda name: name not in cited)[:_MOST_LINKS]
    return Details(
        facts=[(label, text) for label, text in _facts(record) if text],
        checks=[each for each in record.checks if each.status not in _OF_A_WITNESS],
        witnesses=[each for each in record.checks if each.status in _OF_A_WITNESS],
        links={name: f"./{folder}/{quote(name)}" for name in ("record.json", *names)},
        last_pass=last,
        differences=_differences(last.record, record) if last else [],
    )


def _differences(old: Record, new: Record) -> list[Cells]:
    found = diff(old, new)
    more = {"what": f"{len(found) - _MOST_DIFFERENCES} more, which `diff` lists", "A": "", "B": ""}
    return [*of_differences(found[:_MOST_DIFFERENCES]), *[more] * (len(found) > _MOST_DIFFERENCES)]


def _facts(record: Record) -> Iterator[tuple[str, str | None]]:
    yield "Reply", record.run.reply if record.run else None
    if score := record.server and record.server.held_out:
        yield (
            "Score",
            f"{score.score:.1%}: {score.right} of {score.total} in {score.filename}; expected {score.expected:.1%}",
        )
    for row in record.bench.rows[:_MOST_DIFFERENCES] if record.bench else ():
        yield row.title, f"{row.tokens_per_second:,.1f} tokens/s" if row.tokens_per_second else row.detail
    yield "Commit", record.source.commit if record.source else None
    if artifact := record.artifact:
        yield "Artefact", f"{artifact.name}, sha256 {artifact.sha256}"
    if model := record.model:
        yield "Model", f"{model.filename}, {model.quantization}, sha256 {model.sha256}"
        yield "Tokenizer", model.tokenizer.sha256 and f"sha256 {model.tokenizer.sha256}"
    for each in record.extra_models:
        yield each.role.capitalize(), f"{each.identity.filename}, sha256 {each.identity.sha256}"
    yield "Driver", ", ".join(record.host.drivers)
