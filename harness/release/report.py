"""The `report` command: summarize the records under some folders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

from harness.errors import UsageError
from harness.records.fingerprint import HashOf, remembered_hash
from harness.records.history import Entry
from harness.records.store import Gathered, gather
from harness.release.decide import describe_audit, why_outdated
from harness.release.pages import formats, html_page
from harness.release.pages.overview import Overview, RunSummary, overview_of
from harness.schema.matrix import Gate
from harness.system import files
from harness.verdicts.audit import audit

_RENDERERS: dict[str, Callable[[Overview], str]] = {
    "terminal": formats.as_terminal,
    "markdown": formats.as_markdown,
    "junit": formats.as_junit,
    "github": formats.as_annotations,
}
_BY_SUFFIX = {".md": "markdown", ".xml": "junit", ".html": "html", ".htm": "html"}


@dataclass(frozen=True)
class RunFilter:
    backend: str = "*"
    commit: str = ""
    status: str | None = None
    since: datetime | None = None

    def accepts(self, run: RunSummary) -> bool:
        is_recent = self.since is None or run.started >= self.since.replace(tzinfo=UTC)
        is_of = fnmatchcase(run.backend, self.backend.lower()) and run.commit.startswith(self.commit.lower())
        return is_recent and is_of and self.status in (None, run.status)


def read_overview(
    logs: Sequence[Path] | None, wanted: RunFilter, decide: Callable[[Gathered], Gate] | None = None
) -> Overview:
    """Summarize the records under `logs`. The default is ./logs, which need not exist.

    `decide` gives the gate's result. It sees every record, so that no filter can hide a gap.
    """
    for folder in logs or ():
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder", "Give --logs the folder that holds the runs.")
    objection = partial(_objection, hash_of=cache(remembered_hash))
    found = gather(logs or Path().glob("logs"))
    overview = overview_of(found, wanted.accepts, objection)
    gate = decide(found) if decide else None
    whole = None if wanted == RunFilter() else replace(overview_of(found, objection=objection), gate=gate)
    return replace(overview, gate=gate, unfiltered=whole)


def _objection(passed: Entry, hash_of: HashOf) -> str | None:
    if why := why_outdated(passed, hash_of):
        return f"the newest record does not count: {why}"
    audited = audit(passed.stored)
    return None if audited.result == "sound" else describe_audit(audited)


def render(overview: Overview, format_: str, folder: Path = Path()) -> str:
    return html_page.as_html(overview, folder) if format_ == "html" else _RENDERERS[format_](overview)


def write_report(overview: Overview, format_: str | None, output: Path) -> None:
    """Write the report to `output`. Without a format, the file's suffix chooses one."""
    output.parent.mkdir(parents=True, exist_ok=True)
    format_ = format_ or _BY_SUFFIX.get(output.suffix.lower(), "terminal")
    files.write_text(output, render(overview, format_, output.parent))
