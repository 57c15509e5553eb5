"""The answer of `compare` as Markdown for a pull request, and as a page with the texts side by side."""

from pathlib import Path

from harness.reports.screens import speed, upgrade
from harness.reports.screens.run import headline_of
from harness.reports.text import for_markdown, inert, markdown_section
from harness.schema.record import Record

HTML, MARKDOWN = "compare.html", "compare.md"
_TITLES = {"blocks": "What blocks", "excused": "What would block, and is excused", "changed": "What only changed"}
_MOST_LINES = 50


def of_comparison(record: Record) -> dict[str, str]:
    import jinja2

    word, headline = headline_of(record)
    comparison, groups = record.comparison, {_TITLES[key]: found for key, found in upgrade.grouped(record).items()}
    facts = [f"{name}: {label}" for name, label in zip("AB", comparison.labels, strict=True)] if comparison else []
    facts += [f"Try: {record.failure.hint}"] if record.failure and not groups else []
    facts += [f"To find the commit: {comparison.bisect}"] if comparison and comparison.bisect else []
    checks = [{"check": each.name, "status": each.status, "detail": each.detail} for each in record.checks]
    tables = {title: table for title, table in (("Speed", speed.table_of(record)), ("Checks", checks)) if table}

    changes = {
        title: [
            {"change": each.name, "what": each.summary, "note": each.excuse or each.hint * each.blocks}
            for each in found
        ]
        for title, found in groups.items()
    }
    sections = (
        markdown_section(
            f"{title}, {_MOST_LINES} of {len(table)}" if table[_MOST_LINES:] else title, table[:_MOST_LINES]
        )
        for title, table in (changes | tables).items()
    )
    lines = [f"## {word}: {for_markdown(headline)}", "", *(f"- {for_markdown(each)}" for each in facts), "", *sections]

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["text"] = lambda text: "\n".join(map(inert, text.split("\n")))
    page = environment.from_string(Path(__file__).with_name(HTML).read_text(encoding="utf-8"))
    html = page.render(
        word=word, headline=headline, facts=[*facts, f"Record: {record.id}"], groups=groups, tables=tables
    )
    return {MARKDOWN: "\n".join(lines), HTML: html}
