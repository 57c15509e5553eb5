"""Render an overview for the terminal, Markdown, JUnit and GitHub's annotations. Text from records is escaped."""

from collections.abc import Iterator, Mapping, Sequence

from harness.release.pages.changes import Regression, SpeedStep, series_of
from harness.release.pages.overview import Overview, RunSummary, short
from harness.release.pages.sign_off import answer_of, problems_of
from harness.reports.text import aligned, for_markdown, inert, markdown_section
from harness.schema.matrix import CellResult

Table = Sequence[Mapping[str, str]]
_MOST_COMMITS, _MOST_MARKS, _MOST_LINES = 20, 20, 50
_MARKS = {"pass": "+", "fail": "F", "inconclusive": "?", "built": "b"}


def _tables(overview: Overview) -> Iterator[tuple[str, Table]]:
    columns, histories = overview.columns(), overview.histories
    newest, problems = overview.latest, problems_of(overview)
    tables: dict[str, Table] = {}
    tables["What has not passed"] = [
        {"what": each.name, "status": ", ".join(filter(None, [each.status.upper(), each.note])), "cause": each.cause}
        for each in problems
    ]
    changes: list[tuple[str, Regression | SpeedStep]] = []
    changes += [(each.name, each.regression) for each in problems if each.regression]
    changes += [(series.title, step) for series in series_of(overview) for step in series.steps]
    tables["What changed"] = [
        {"what": name * (not index), "change": text}
        for name, change in changes
        for index, text in enumerate(filter(None, [change.describe(), change.command]))
    ]
    tables["Backends by commit"] = [
        {"commit": short(commit), **{column: _word(runs[column]) if column in runs else "-" for column in columns}}
        for commit, runs in list(overview.grid().items())[:_MOST_COMMITS]
    ]
    tables["Cells (+ pass, F fail, ? inconclusive, b built; the newest last)"] = [
        {
            "cell": cell,
            "history": "".join(_MARKS[run.status] for run in runs[-_MOST_MARKS:]),
            "newest": _word(newest.get(cell, runs[-1])),
            "on": newest.get(cell, runs[-1]).hardware,
        }
        for cell, runs in histories.items()
    ]
    tables["Evidence"] = [
        {"record": run.id, "line": f"{each.file}:{each.line}", "text": " ".join(each.text.split())}
        for run in _open_troubles(overview)
        for each in run.evidence[:3]
    ]
    tables["Speed, the newest last"] = [
        {"speed": points[-1][1].title, "tokens/s": " ".join(f"{each.tokens_per_second:.1f}" for _, each in points[-6:])}
        for points in overview.speeds()
    ]
    tables["Damaged records"] = [each.model_dump() for each in overview.damaged]
    for title, table in tables.items():
        if table:
            yield f"{title}, {_MOST_LINES} of {len(table)}" if len(table) > _MOST_LINES else title, table[:_MOST_LINES]


def _word(run: RunSummary) -> str:
    return "built only" if run.status == "built" else run.status.upper()


def _open_troubles(overview: Overview) -> list[RunSummary]:
    """Return the cells that have not passed, and the newest runs outside any cell that did not pass."""
    return [*(run for run in overview.states if run.is_trouble), *overview.other_troubles()]


def _headline(overview: Overview) -> str:
    answer = answer_of(overview)
    return f"Can we ship? {answer.word}: {answer.reason}. {len(overview.runs)} records."


def as_terminal(overview: Overview) -> str:
    parts = ["\n  ".join([title, *aligned(table)]) for title, table in _tables(overview)]
    return "\n\n".join([inert(_headline(overview)), *parts]) + "\n"


def as_markdown(overview: Overview) -> str:
    parts = [markdown_section(title, table) for title, table in _tables(overview)]
    return "\n".join([f"{for_markdown(_headline(overview))}\n", *parts])


def as_data(overview: Overview) -> dict[str, object]:
    keys = ("id", "kind", "status", "commit", "backend", "model", "hardware", "summary")
    runs = [{key: getattr(run, key) for key in keys} | {"started": run.started.isoformat()} for run in overview.runs]
    return {"runs": runs, "damaged": [each.model_dump() for each in overview.damaged]}


def _gaps(overview: Overview) -> list[CellResult]:
    return [cell for cell in overview.gate.cells if cell.blocks] if overview.gate else []


def as_annotations(overview: Overview) -> str:
    lines = [
        _command("error" if run.status == "fail" else "warning", run.cell, f"{run.summary} {run.hint} ({run.id})")
        for run in _open_troubles(overview)
    ]
    lines += (_command("error", cell.id, f"The gate is blocked: {cell.reason}") for cell in _gaps(overview))
    lines += (_command("warning", "Damaged record", f"{each.path}: {each.problem}") for each in overview.damaged)
    return "".join(lines)


def _command(level: str, title: str, message: str) -> str:
    title, message = (inert(text).replace("%", "%25") for text in (title, message))
    return f"::{level} title={title.replace(':', '%3A').replace(',', '%2C')}::{message}\n"


def as_junit(overview: Overview) -> str:
    from xml.etree import ElementTree as Xml

    kinds = {"fail": "failure", "inconclusive": "error", "built": "skipped"}
    cases = []
    for run in overview.runs:
        group = f"{run.column}.{short(run.commit)}"
        cases.append((group, f"{run.cell} ({run.id})", kinds.get(run.status), run.summary, run.evidence))
    cases += (("gate", cell.id, "failure", cell.reason, ()) for cell in _gaps(overview))
    cases += (("damaged", each.path, "error", each.problem, ()) for each in overview.damaged)
    totals = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    counts = {name: str(sum(case[2] == kind for case in cases)) for name, kind in totals.items()}
    root = Xml.Element("testsuites")
    suite = Xml.SubElement(root, "testsuite", counts, name="llama-harness", tests=str(len(cases)))
    for group, name, kind, message, evidence in cases:
        case = Xml.SubElement(suite, "testcase", classname=inert(group), name=inert(name))
        if kind:
            lines = (inert(f"{each.file}:{each.line}: {each.text}") for each in evidence)
            Xml.SubElement(case, kind, message=inert(message)).text = "\n".join(lines)
    return Xml.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
