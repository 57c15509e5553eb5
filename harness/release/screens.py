"""Screens for a matrix, a gate, an audit and a difference."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from harness.errors import Exit
from harness.release.cells import Cell
from harness.reports.screens import Screen
from harness.reports.screens.speed import listed, of_differences
from harness.reports.text import size
from harness.schema.matrix import CellResult, Gate
from harness.schema.printed import Audit, Bundle
from harness.schema.record import Difference

_WORDS = {Exit.PASS: "PASS", Exit.FAIL: "FAIL", Exit.PREREQUISITE: "INCOMPLETE", Exit.INCONCLUSIVE: "INCONCLUSIVE"}
_AUDITS = {
    "sound": "the files have their hashes, and the evidence gives the recorded verdict",
    "altered": "this is not what the run wrote",
    "untrusted": "it is consistent, but not signed as demanded",
    "judged otherwise": "no edit shows, but this harness judges the evidence differently from the one that wrote it",
    "unfinished": "there is no verdict to check",
}
_OF_A_FILE = {
    "passed": ("SOUND", "this is the very file that passed"),
    "not passed": ("FAIL", "the record is sound and names this file, but it is not of a `verify` that passed"),
    "another": ("FAIL", "the record is sound, but this is not the file that it verified"),
    "no hash": ("INCONCLUSIVE", "the record is sound, but holds no hash of an archive: verify the file with --bin-dir"),
}


def of_cells(cells: Sequence[Cell]) -> Screen:
    table = [
        {
            "cell": cell.id,
            "commit": "an artifact" if cell.recipe.artifact else cell.recipe.source.commit[:12],
            "needed": "required" if cell.traits.required else "optional",
            "runner": ", ".join(cell.traits.labels) or f"hosted{', builds only' * cell.needs_gpu}",
        }
        for cell in cells
    ]
    return Screen("", f"{len(cells)} cell{'s' * (len(cells) != 1)}", (), table)


def cell_as_data(cell: Cell) -> dict[str, object]:
    about = {"id": cell.id, "backend": cell.recipe.backend, "commit": cell.recipe.source.commit}
    return about | cell.traits.model_dump(include={"required", "labels"})


def of_results(results: Sequence[CellResult], code: Exit) -> Screen:
    statuses = [each.status for each in results]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    word = "BUILT" if code == Exit.PASS and "pass" not in statuses else _WORDS[code]
    return Screen(word, counts, (), [_row(each) for each in results])


def of_gate(gate: Gate) -> Screen:
    rows = listed("damaged", [f"{each.path}: {each.problem}" for each in gate.damaged])
    return Screen(gate.verdict.upper(), gate.summary, tuple(rows), [_row(each) for each in gate.cells])


def _row(result: CellResult) -> dict[str, str]:
    waived = f"WAIVED until {result.waiver.until}: {result.waiver.reason}; " if result.waiver else ""
    return {
        "cell": result.id,
        "commit": result.commit[:7] if result.artifact is None else f"sha256 {result.artifact[:12] or 'unknown'}",
        "status": ", ".join([result.status.upper(), *result.notes]),
        "record": result.record or "",
        "why": "; ".join(filter(None, [f"{waived}{result.reason}", result.caveat])),
    }


def of_audit(audit: Audit, hardware: str) -> Screen:
    rows = [
        ("record", f"{audit.id}, whose verdict is {audit.verdict}"),
        *listed("problem", audit.problems),
        *([("derived", ", ".join(audit.derived))] if audit.derived else ()),
        *([("lacks", f"{', '.join(audit.lacks)}, which a pass needs today")] if audit.lacks else ()),
        *([("only with", ", ".join(audit.verified_with))] if audit.verified_with else ()),
        *([("signed by", audit.signed_by)] if audit.signed_by else ()),
    ]
    if audit.artifact and audit.result == "sound":
        ran_on = [("ran on", hardware)] if audit.artifact == "passed" else []
        return Screen(*_OF_A_FILE[audit.artifact], (*rows, *ran_on))
    return Screen(audit.result.upper(), _AUDITS[audit.result], tuple(rows))


def of_diff(a: str, b: str, found: Sequence[Difference]) -> Screen:
    return Screen("", f"{len(found)} differences", (("A", a), ("B", b)), of_differences(found))


def of_bundle(bundle: Bundle) -> Screen:
    parts = Counter(name.partition("/")[0] for name in bundle.files)
    command = [
        f"python{bundle.python}",
        PurePath(bundle.path).name,
        *(("self-test", bundle.recipes[0]) if bundle.recipes else ("matrix",)),
    ]
    rows = (
        ("for", f"{bundle.platform}, Python {bundle.python}"),
        ("recipes", ", ".join(bundle.recipes) or "those of the matrix"),
        *((name, str(parts[name])) for name in ("sources", "wheels", "models", "files") if parts[name]),
        ("sha256", bundle.sha256),
        ("run it with", shlex.join(command)),
    )
    return Screen("", f"{bundle.path}, {size(bundle.bytes)}", rows)
