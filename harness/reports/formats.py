"""Render an overview for the terminal, Markdown, JUnit and GitHub's annotations. Text from records is escaped."""

import re
from collections.abc import Iterator, Mapping, Sequence

from harness.reports.overview import Overview, RunSummary
from harness.reports.text import aligned, inert

Table = Sequence[Mapping[str, str]]
_MOST_COMMITS, _MOST_MARKS, _MOST_LINES = 20, 20, 50
_MARKS = {"pass": "+", "fail": "F", "inconclusive": "?", "built": "b"}


def _tables(overview: Overview) -> Iterator[tuple[str, Table]]:
    columns, histories = overview.columns(), overview.histories()
    newest = {run.cell: run for run in reversed(overview.states)}
    grid = [
        {"commit": commit[:12], **{column: _word(runs[column]) if column in runs else "-" for column in columns}}
        for commit, runs in list(overview.grid().items())[:_MOST_COMMITS]
    ]
    cells = [
        {
            "cell": cell,
            "history": "".join(_MARKS[run.status] for run in runs[-_MOST_MARKS:]),
            "newest": _word(newest.get(cell, runs[-1])),
            "on": newest.get(cell, runs[-1]).hardware,
            "why": newest.get(cell, runs[-1]).summary,
        }
        for cell, runs in histories.items()
    ]
    evidence = [
        {"record": run.id, "line": f"{each.file}:{each.line}", "text": " ".join(each.text.split())}
        for run in _open_troubles(overview)
        for each in run.evidence[:3]
    ]
    speeds = [
        {"speed": points[-1][1].title, "tokens/s": " ".join(f"{each.tokens_per_second:.1f}" for _, each in points[-6:])}
        for points in overview.speeds()
    ]
    damaged = [each.model_dump() for each in overview.damaged]
    titles = (
        "Backends by commit",
        "Cells (+ pass, F fail, ? inconclusive, b built; the newest last)",
        "Evidence",
        "Speed, the newest last",
        "Damaged records",
    )
    for title, table in zip(titles, (grid, cells, evidence, speeds, damaged), strict=True):
        if table:
            yield (
                f"{title}{f', {_MOST_LINES} of {len(table)}' if len(table) > _MOST_LINES else ''}",
                table[:_MOST_LINES],
            )


def _word(run: RunSummary) -> str:
    return "built only" if run.status == "built" else run.status.upper()


def _open_troubles(overview: Overview) -> list[RunSummary]:
    """Return the cells that have not passed, and the newest runs outside any cell that did not pass."""
    others = {(run.commit, run.cell): run for run in reversed(overview.runs) if not run.is_graded}
    return [run for run in (*overview.states, *others.values()) if run.status in ("fail", "inconclusive")]


def as_terminal(overview: Overview) -> str:
    parts = ["\n  ".join([title, *aligned(table)]) for title, table in _tables(overview)]
    return "\n\n".join([f"{len(overview.runs)} records", *parts]) + "\n"


def as_markdown(overview: Overview) -> str:
    parts = [markdown_section(title, table) for title, table in _tables(overview)]
    return "\n".join([f"{len(overview.runs)} records\n", *parts])


def markdown_section(title: str, table: Table) -> str:
    names = list(table[0])
    lines = [map(_escaped, names), ["---"] * len(names), *([_escaped(row[name]) for name in names] for row in table)]
    return "\n".join([f"### {_escaped(title)}", "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$@!]|:(?=/)|(?<=www)\.", lambda found: f"&#{ord(found[0])};", inert(text))


def as_data(overview: Overview) -> dict[str, object]:
    keys = ("id", "kind", "status", "commit", "backend", "model", "hardware", "summary")
    runs = [{key: getattr(run, key) for key in keys} | {"started": run.started.isoformat()} for run in overview.runs]
    return {"runs": runs, "damaged": [each.model_dump() for each in overview.damaged]}


def as_annotations(overview: Overview) -> str:
    lines = [
        _command("error" if run.status == "fail" else "warning", run.cell, f"{run.summary} {run.hint} ({run.id})")
        for run in _open_troubles(overview)
    ]
    lines += (_command("warning", "Damaged record", f"{each.path}: {each.problem}") for each in overview.damaged)
    return "".join(lines)


def _command(level: str, title: str, message: str) -> str:
    title, message = (inert(text).replace("%", "%25") for text in (title, message))
    return f"::{level} title={title.replace(':', '%3A').replace(',', '%2C')}::{message}\n"


def as_junit(overview: Overview) -> str:
    from xml.etree import ElementTree as Xml

    kinds = {"fail": "failure", "inconclusive": "error", "built": "skipped"}
    cases = [
        (f"{run.column}.{run.commit[:12]}", f"{run.cell} ({run.id})", kinds.get(run.status), run.summary, run.evidence)
        for run in overview.runs
    ]
    cases += (("damaged", each.path, "error", each.problem, ()) for each in overview.damaged)
    counts = {
        name: str(sum(case[2] == kind for case in cases))
        for name, kind in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped"))
    }
    root = Xml.Element("testsuites")
    suite = Xml.SubElement(root, "testsuite", counts, name="llama-harness", tests=str(len(cases)))
    for group, name, kind, message, evidence in cases:
        case = Xml.SubElement(suite, "testcase", classname=inert(group), name=inert(name))
        if kind:
            lines = (inert(f"{each.file}:{each.line}: {each.text}") for each in evidence)
            Xml.SubElement(case, kind, message=inert(message)).text = "\n".join(lines)
    return Xml.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
